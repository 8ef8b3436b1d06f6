"""Labels each Node with its GPUs."""
