"""`kubectl gpu suspects`: the cards that are most likely to be bad, and why."""
