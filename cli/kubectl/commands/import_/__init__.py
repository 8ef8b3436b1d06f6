"""`kubectl gpu import`. The package's name has an underscore because `import` is a keyword."""
