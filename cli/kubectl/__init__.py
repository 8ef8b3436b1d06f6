"""The `kubectl gpu` plugin."""
