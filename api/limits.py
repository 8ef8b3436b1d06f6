"""Limits that both a CRD's schema and the agent enforce. This module does not import pydantic."""

MAX_SHARES = 64
"""The most claims that can share one GPU or partition."""
