"""The code that several commands of `kubectl gpu` use."""
