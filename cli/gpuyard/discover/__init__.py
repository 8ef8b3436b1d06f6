"""`gpuyard discover`: shows a host's GPUs and what the agent would publish about them."""
