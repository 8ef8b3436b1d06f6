"""The GPUCordon resource, which takes GPUs out of service."""
