"""Reconciles GPUPartitionLayouts. The agents partition the GPUs, and the controller reports the progress."""
