"""One maintenance engine, the four kinds of work that it does, and validation."""
