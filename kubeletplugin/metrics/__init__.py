"""The agent's metrics, and their export."""
