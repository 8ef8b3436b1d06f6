"""PhysicalGPU: one PCI slot of one node. The agent imports only `names`, which needs no pydantic."""
