"""The GPUPartitionLayout's names, for code that must not import its model."""

KIND = "GPUPartitionLayout"
PLURAL = "gpupartitionlayouts"
