"""Reads GPUs through the NVIDIA Management Library (NVML), which is loaded only in a child process.

`discovery` keeps the latest readings, `reader` decides which GPU to blame for a failure, and `worker` talks
to one process. The code of that process is in `child`.
"""
