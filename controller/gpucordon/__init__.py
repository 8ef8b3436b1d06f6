"""Reports on GPUCordons and drains their GPUs. Each agent takes the cordoned GPUs out of service itself."""
