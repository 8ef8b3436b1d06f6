KIND, PLURAL = "GPUPartitionLayout", "gpupartitionlayouts"
