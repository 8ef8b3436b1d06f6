"""Keeps gpuyard out of the way of a vendor's operator that still runs."""
