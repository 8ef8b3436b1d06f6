"""Finds out which pods use which GPUs, annotates those pods, and records Events on them."""
