"""Drivers, firmware, recovery and validation: their resources, and what they keep on a Node."""
