"""Everything that differs between GPU vendors, with one folder for each. Start at `registry`."""
