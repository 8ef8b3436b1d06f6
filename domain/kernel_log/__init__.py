"""The formats of the kernel's log, and those of its lines that mean the same for every vendor's GPUs."""
