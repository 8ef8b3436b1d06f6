"""The faults that can be injected into a simulated GPU, and what ends them. `table.py` lists them."""
