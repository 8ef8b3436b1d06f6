"""The process that loads NVML. The agent starts it, and never imports this package."""
