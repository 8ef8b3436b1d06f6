"""Takes pods off GPUs: who has one, how they are evicted, and on how many nodes at a time."""
