"""Sends the AWS SDK's requests with the proxy and certificate rules of our other clients."""

import os
import ssl
from typing import Any

from botocore.exceptions import ProxyConnectionError
from botocore.httpsession import URLLib3Session

from gpuyard.api.errors import GpuyardError
from gpuyard.kube import proxies
from gpuyard.kube.proxies import Proxy
from gpuyard.kube.tls import relax_to_go_verification


class S3Transport:
    """The SDK knows no ranges in NO_PROXY, and trusts neither an intermediate CA nor the system's CAs."""

    def __init__(self, ca_bundle: str | None, timeout: tuple[float, float]) -> None:
        self.proxy: Proxy | None = None
        """The proxy of the latest request."""
        self._ca_bundle = ca_bundle or os.environ.get("REQUESTS_CA_BUNDLE")
        self._timeout = timeout
        self._sessions: dict[Proxy | None, _Session] = {}

    def send(self, request: Any, **_: object) -> Any:
        """Handle the SDK's event `before-send`. Only the request shows the bucket's real host."""
        proxy = self.proxy = proxies.from_environment(request.url)
        if proxy not in self._sessions:
            self._sessions[proxy] = _Session(self._ca_bundle, proxy, self._timeout)
        try:
            return self._sessions[proxy].send(request)
        except ProxyConnectionError:  # Its text has the proxy's URL, which is not always masked.
            raise GpuyardError(f"S3: cannot connect{proxies.describe_proxy(proxy)}") from None

    def close(self) -> None:
        for session in self._sessions.values():
            session.close()


class _Session(URLLib3Session):  # type: ignore[misc]
    def __init__(self, ca_bundle: str | None, proxy: Proxy | None, timeout: tuple[float, float]) -> None:
        self._trusts_system = not ca_bundle
        routes = {"http": proxy.url, "https": proxy.url} if proxy else {}
        super().__init__(verify=ca_bundle or True, proxies=routes, timeout=timeout)

    def _get_ssl_context(self) -> ssl.SSLContext:
        context = super()._get_ssl_context()
        if self._trusts_system:
            context.load_default_certs()
        return relax_to_go_verification(context)
