"""Access to a node's hardware that every vendor's backend shares: sysfs, the PCI bus, VFIO and deadlines."""
