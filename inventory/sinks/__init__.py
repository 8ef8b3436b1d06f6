"""Where records are sent. Each sink blocks, and imports its library only when it is used."""
