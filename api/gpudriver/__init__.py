"""The GPUDriver resource, which installs and upgrades the GPU driver on a pool of nodes."""
