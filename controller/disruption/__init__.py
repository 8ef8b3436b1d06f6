"""Takes pods off GPUs: the drainer, the budget that limits it, and evictions from unhealthy GPUs."""
