"""The names and conventions of NVIDIA's own Kubernetes components and driver. Nothing here does I/O."""
