"""The files through which the container runtime gives a container its GPUs."""
