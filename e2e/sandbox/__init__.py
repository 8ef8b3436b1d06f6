"""Runs a throw-away Kubernetes cluster as processes on this machine, and gpuyard's daemons in it."""
