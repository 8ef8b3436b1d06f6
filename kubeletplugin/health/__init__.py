"""Decides which GPUs have faults, remembers the faults across restarts, and tells the kubelet."""
