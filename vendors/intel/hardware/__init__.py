"""Intel's hardware, through sysfs and the DRM query ioctl."""
