"""`gpuyard inventory collect`, the replacement for the program gpuid in a cluster that has no gpuyard agent.

Like gpuid, it runs `nvidia-smi` in another stack's pods, labels their nodes with the GPUs' serials, and
exports the serials. It takes gpuid's environment variables, and keeps its log lines and metric names.
"""
