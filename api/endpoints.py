"""Validates the URL of an endpoint, for the ClusterPolicy and for the agent's flags."""

from urllib.parse import urlsplit


def endpoint_error(endpoint: str) -> str | None:
    """Return what is wrong with the URL, without quoting it, since it may hold a password."""
    try:
        url = urlsplit(endpoint)
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return "must not hold a user name or password" if "@" in url.netloc else None
    except ValueError:
        pass
    return "must be an http:// or https:// URL with a host and a valid port"
