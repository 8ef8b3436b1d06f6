"""Pure functions from the node's state to the devices that pods may get."""
