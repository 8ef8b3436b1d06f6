"""`kubectl gpu doctor`."""
