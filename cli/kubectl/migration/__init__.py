"""`kubectl gpu migrate`."""
