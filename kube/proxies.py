"""Chooses the proxy for a URL by the rules of Go's clients, for which clusters set these variables."""

import os
import re
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from urllib.parse import urlsplit

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.text import url_host

_DEFAULT_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True)
class Proxy:
    url: str = field(repr=False)
    """The URL may hold a password, so messages use `name`."""
    name: str
    """The URL without its user and password, for messages."""

    @classmethod
    def parse(cls, text: str, setting: str) -> "Proxy":
        """An error names `setting` and does not quote the text, which may hold a password."""
        text = text.strip()
        try:
            url = urlsplit(text if "://" in text else f"http://{text}")
            host, port = url.hostname, url.port
        except ValueError:
            host = None
        # A password with a slash in it would otherwise be taken for a host, a port and a path.
        if not host or "@" in url.path + url.query + url.fragment:
            raise GpuyardError(
                f"{setting} is not a URL such as http://USER:PASSWORD@HOST:PORT, with any /, ? or # in "
                "the password percent-encoded"
            )
        if url.scheme not in _DEFAULT_PORTS:
            raise GpuyardError(f"{setting} must be an http:// or https:// proxy; SOCKS is not supported")
        address = f"{url_host(host)}:{port or _DEFAULT_PORTS[url.scheme]}"
        login, at, _ = url.netloc.rpartition("@")
        return cls(f"{url.scheme}://{login}{at}{address}", f"{url.scheme}://{address}")


def from_environment(url: str) -> Proxy | None:
    """Return the proxy that HTTPS_PROXY or HTTP_PROXY names for `url`, unless NO_PROXY exempts its host."""
    try:
        target = urlsplit(url)
        host, port = target.hostname or "", target.port or _DEFAULT_PORTS[target.scheme]
    except (ValueError, KeyError):
        return None  # The request itself will report what is wrong with the URL.
    variable = f"{target.scheme.upper()}_PROXY"
    text = os.environ.get(variable, "").strip() or os.environ.get(variable.lower(), "").strip()
    return Proxy.parse(text, variable) if text and not _is_exempt(host, port) else None


def describe_proxy(proxy: Proxy | None) -> str:
    """Return the words that name the proxy in an error, if there is a proxy."""
    return f" through the proxy {proxy.name}" if proxy else ""


def _is_exempt(host: str, port: int) -> bool:
    address = _address(host)
    if host == "localhost" or (address and address.is_loopback):
        return True
    # Programs disagree on which spelling wins, so a host that either one lists is exempt.
    listed = f"{os.environ.get('NO_PROXY', '')},{os.environ.get('no_proxy', '')}"
    return any(_matches(entry, host, port) for entry in re.findall(r"[^\s,]+", listed.lower()))


def _matches(entry: str, host: str, port: int) -> bool:
    address = _address(host)
    if entry == "*":
        return True
    if "/" in entry:
        try:
            return address is not None and address in ip_network(entry, strict=False)
        except ValueError:
            return False
    if with_port := re.fullmatch(r"(\[.*\]|[^:]*):([0-9]{1,5})", entry):
        if int(with_port[2]) != port:
            return False
        entry = with_port[1]
    if address:
        return address == _address(entry.strip("[]"))
    if entry.startswith((".", "*.")):
        return host.endswith(entry.removeprefix("*"))
    return host == entry or host.endswith(f".{entry}")


def _address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(host)
    except ValueError:
        return None
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address
