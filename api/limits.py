"""Limits that both a CRD's schema and the agent enforce. This module does not import pydantic."""

MAX_SHARES = 64
"""The most claims that can share one GPU or partition."""

MAX_REPLICAS = 1000
"""The most replicas of one GPU or partition that a device plugin config may ask for."""

MAX_PLUGIN_CONFIG_BYTES = 2**16
"""The largest size of one device plugin config."""
