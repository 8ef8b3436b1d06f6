"""Models and names that every other package shares. Nothing here does I/O."""
