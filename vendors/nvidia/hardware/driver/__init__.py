"""Finds NVIDIA's user-space driver on the host, and brings its files and device nodes into containers."""
