"""What `kubectl gpu import` and the vendors' importers share. Nothing here does I/O."""
