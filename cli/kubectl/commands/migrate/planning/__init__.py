"""Compares the cluster as it is with the cluster as it will be once some nodes have moved."""
