"""The cluster's history of its GPUs, in SQLite or PostgreSQL. Every call in this package blocks."""
