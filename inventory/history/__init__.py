"""The history store, on SQLite or PostgreSQL. Everything here blocks."""
