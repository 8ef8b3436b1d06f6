"""Sends the GPU inventory from the history's outbox to the exporters that the policy lists."""
