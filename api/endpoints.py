from urllib.parse import urlsplit


def endpoint_error(endpoint: str) -> str | None:
    """It does not quote the URL, which may hold a password."""
    try:
        if (url := urlsplit(endpoint)).scheme in ("http", "https") and url.hostname and url.port != 0:
            return "must not hold a user name or password" if "@" in url.netloc else None
    except ValueError:
        pass
    return "must be an http:// or https:// URL with a host and a valid port"
