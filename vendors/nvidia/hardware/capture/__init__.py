"""Reads a capture: the XML output of `nvidia-smi -q -x`, which may have been saved on another machine."""
