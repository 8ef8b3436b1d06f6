"""The agent's Prometheus metrics, and their export over OTLP."""
