"""Keeps a GPUHealthRecord for each card that has had a fault."""
