"""What the scheduler could give to whom, worked out from the same objects."""
