"""One module for each thing that a policy asks for."""
