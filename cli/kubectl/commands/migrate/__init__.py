"""`kubectl gpu migrate`: moves nodes from a device plugin to DRA, and back."""
