"""Keeps a copy of the history's SQLite file outside the controller's pod."""
