"""Follows the kernel's log, and gives the health monitor what it says of the node's GPUs."""
