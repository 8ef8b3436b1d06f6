"""Intel GPUs, on the kernel drivers i915 and xe."""
