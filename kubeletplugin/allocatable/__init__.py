"""Makes and destroys partitions: as layouts say, and for claims."""
