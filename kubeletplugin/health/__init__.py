"""Which GPUs are faulty or cordoned."""
