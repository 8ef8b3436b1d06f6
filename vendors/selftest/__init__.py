"""What `gpuyard selftest` asks of a vendor, and the bundle in which it saves a host's readings."""
