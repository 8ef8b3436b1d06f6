"""OTLP over HTTP. The exporters get a `requests` session with gpuyard's rules for TLS and proxies."""

import ssl
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from email.utils import mktime_tz, parsedate_tz
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit, urlunsplit

import requests
import urllib3
from google.protobuf.message import DecodeError
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.log_exporter import OTLPLogExporter
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceResponse
from requests.adapters import HTTPAdapter

from gpuyard.kube import proxies
from gpuyard.kube.tls import relax_to_go_verification
from gpuyard.kubeletplugin.config import OtlpSettings
from gpuyard.kubeletplugin.metrics.otlp.connection import (
    TIMEOUT_SECONDS,
    Accepted,
    ExportError,
    GatewayConnection,
    Signal,
)
from gpuyard.kubeletplugin.metrics.otlp.credentials import Credentials

_RETRYABLE_STATUSES = (
    HTTPStatus.TOO_MANY_REQUESTS,
    HTTPStatus.BAD_GATEWAY,
    HTTPStatus.SERVICE_UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT,
)
_MAX_RESPONSE_BYTES = 2**16


class HttpConnection(GatewayConnection):
    def __init__(self, settings: OtlpSettings, credentials: Credentials) -> None:
        proxy = proxies.from_environment(settings.endpoint)
        self._adapter = _GatewayAdapter(settings, credentials, proxies.describe_proxy(proxy))
        session = requests.Session()
        session.trust_env = False  # It would read `.netrc`, and choose a proxy by other rules than Go's.
        if proxy:
            session.proxies = {"all": proxy.url}
        session.mount("http://", self._adapter)
        session.mount("https://", self._adapter)
        options: dict[str, Any] = {
            "headers": {name: value for name, value in credentials.headers if name != "content-type"},
            "timeout": TIMEOUT_SECONDS,
            "compression": Compression.NoCompression,
            "session": session,
        }
        super().__init__(
            OTLPMetricExporter(_signal_url(settings.endpoint, "metrics"), **options),
            OTLPLogExporter(_signal_url(settings.endpoint, "logs"), **options),
        )

    def _take_outcome(self) -> Accepted | ExportError | None:
        outcome = self._adapter.outcome
        self._adapter.outcome = None
        return outcome


class _GatewayAdapter(HTTPAdapter):
    """Connects with our TLS settings, and records the outcome of each request."""

    def __init__(self, settings: OtlpSettings, credentials: Credentials, via_proxy: str) -> None:
        super().__init__()
        self.outcome: Accepted | ExportError | None = None
        self._via_proxy = via_proxy
        self._tls_options: dict[str, Any] = {}
        if urlsplit(settings.endpoint).scheme == "https":
            context = credentials.ssl_context(verify=not settings.skip_verify)
            self._tls_options = {
                "ssl_context": context,
                "cert_reqs": context.verify_mode,
                "server_hostname": settings.server_name,
            }
        if settings.skip_verify:  # The user asked for it, and urllib3 would warn at every push.
            urllib3.disable_warnings(urllib3.exceptions.InsecureRequestWarning)

    def build_connection_pool_key_attributes(self, request: Any, verify: Any, cert: Any = None) -> Any:
        host_options, _ = super().build_connection_pool_key_attributes(request, verify, cert)
        return host_options, self._tls_options

    def cert_verify(self, conn: Any, url: Any, verify: Any, cert: Any) -> None:
        """Keep `requests` from adding its bundle of CAs to those that we trust."""

    def proxy_manager_for(self, proxy: str, **options: Any) -> Any:
        if proxy.startswith("https://") and proxy not in self.proxy_manager:
            options["proxy_ssl_context"] = relax_to_go_verification(ssl.create_default_context())
        return super().proxy_manager_for(proxy, **options)

    def send(self, request: requests.PreparedRequest, *arguments: Any, **options: Any) -> requests.Response:
        """A failure is raised as an ExportError, which the exporter does not know and so does not retry."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        try:
            with closing(super().send(request, *arguments, **options)) as response:
                body = _read_body(response, deadline)
        except (requests.RequestException, urllib3.exceptions.HTTPError, OSError) as error:
            self.outcome = ExportError(self._describe(error), retryable=True)
            raise self.outcome from None
        if response.status_code // 100 != 2:
            retryable = response.status_code in _RETRYABLE_STATUSES
            self.outcome = ExportError(
                f"the gateway answered {response.status_code}{self._via_proxy}",
                retryable=retryable,
                retry_after=_retry_after(response) if retryable else None,
            )
            raise self.outcome
        self.outcome = _accepted(request.url or "", body)
        return response

    def _describe(self, error: BaseException) -> str:
        """Say why there was no response. The libraries' own messages may quote the proxy's password."""
        causes = list(_causes(error))
        for cause in causes:
            if isinstance(cause, ssl.SSLCertVerificationError):
                return f"its certificate{self._via_proxy} is refused: {cause.verify_message}"
            if isinstance(cause, TimeoutError):
                return f"no answer{self._via_proxy} within {TIMEOUT_SECONDS} s"
        reason = getattr(causes[-1], "strerror", None) or type(error).__name__
        return f"the connection{self._via_proxy} failed: {reason}"


def _read_body(response: requests.Response, deadline: float) -> bytes:
    """The timeout of `requests` is for each read, so a body that trickles in would block later pushes."""
    body = b""
    while len(body) < _MAX_RESPONSE_BYTES and time.monotonic() < deadline:
        part = response.raw.read1(_MAX_RESPONSE_BYTES - len(body), decode_content=True)
        if not part:
            break
        body += part
    return body


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _signal_url(endpoint: str, signal: Signal) -> str:
    url = urlsplit(endpoint)
    return urlunsplit(url._replace(path=f"{url.path.rstrip('/')}/v1/{signal}"))


def _accepted(url: str, body: bytes) -> Accepted:
    is_metrics = urlsplit(url).path.endswith("/metrics")
    response = ExportMetricsServiceResponse() if is_metrics else ExportLogsServiceResponse()
    try:
        response.ParseFromString(body)
    except DecodeError:  # Some gateways answer a success with JSON or plain text.
        return Accepted()
    return Accepted.from_response(response)


def _retry_after(response: requests.Response) -> float | None:
    """Read the Retry-After header, which has either seconds or a date."""
    value = response.headers.get("Retry-After", "").strip()
    if value.isdecimal():
        return float(value)
    with suppress(ValueError, OverflowError):
        date = parsedate_tz(value)
        if date:
            return max(mktime_tz(date) - time.time(), 0)
    return None
