"""The destinations of exported serials. Each sink blocks, and its library is imported only on use."""
