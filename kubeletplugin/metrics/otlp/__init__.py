"""Pushes the agent's metrics and logs to an OTLP gateway, through opentelemetry-exporter-otlp.

The agent imports this package only when a gateway is configured.
"""
