"""`gpuyard diagnose`, which says what a saved kernel log shows to be wrong with a node's GPUs."""
