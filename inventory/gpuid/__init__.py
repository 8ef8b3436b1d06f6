"""`gpuyard inventory collect`: serials from `nvidia-smi` in another stack's pods."""
