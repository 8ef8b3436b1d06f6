"""Tests a node's GPUs from a pod: after each maintenance, on request, and when the hardware has changed."""
