"""The GPUCordon resource."""
