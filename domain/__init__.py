"""Models and pure logic that several programs share, such as GPUs, partitions and health. It does no I/O."""
