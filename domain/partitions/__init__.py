"""GPU partitions: their device names, the layouts that ask for them, and the planner that applies those."""
