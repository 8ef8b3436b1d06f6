"""Publishes one PhysicalGPU object for each of the node's PCI slots that has a GPU."""
