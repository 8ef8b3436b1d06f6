"""GPUClass: a pool of PhysicalGPUs, chosen by their labels."""
