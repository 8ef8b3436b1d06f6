"""Finds out which pods use which GPUs, and annotates those pods."""
