"""GPUPartitionLayout: how the GPUs of some nodes are partitioned and shared."""
