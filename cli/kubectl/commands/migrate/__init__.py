"""`kubectl gpu migrate`: moves nodes from a vendor's stack or to DRA, and back."""
