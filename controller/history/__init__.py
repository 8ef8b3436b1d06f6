"""Copies each agent's journal into the history database, and answers queries about it."""
