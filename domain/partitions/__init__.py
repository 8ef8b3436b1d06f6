"""Partitions: their names, the layouts that ask for them, and the plan that gets there."""
