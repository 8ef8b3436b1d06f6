"""Serial records, their export, and the history of each card."""
