"""Simulated GPU hosts, which the unmodified product runs on."""
