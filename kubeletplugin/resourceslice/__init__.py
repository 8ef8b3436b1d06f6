"""Publishes the node's allocatable devices as ResourceSlices."""
