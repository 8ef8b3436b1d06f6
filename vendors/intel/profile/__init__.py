"""The names and conventions of Intel's own Kubernetes components. Nothing here does I/O."""
