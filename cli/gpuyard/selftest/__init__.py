"""`gpuyard selftest`: checks gpuyard against a host's real GPUs and their vendor's own tool."""
