"""Reads and changes Intel's GPUs, through sysfs and the DRM query ioctl."""
