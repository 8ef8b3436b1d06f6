"""Pushes the agent's metrics and logs to an OTLP gateway. It is imported only when one is set."""
