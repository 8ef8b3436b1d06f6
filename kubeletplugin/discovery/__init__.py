"""Finds the node's GPUs through each vendor's backend, and remembers which card was in which PCI slot."""
