"""OTLP over gRPC. The exporters get channels with gpuyard's rules for TLS and proxies."""

import re
import ssl
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import grpc
from google.protobuf.message import DecodeError
from google.rpc.error_details_pb2 import RetryInfo  # type: ignore[import-untyped]
from google.rpc.status_pb2 import Status  # type: ignore[import-untyped]
from opentelemetry.exporter.otlp.proto.grpc.log_exporter import OTLPLogExporter
from opentelemetry.exporter.otlp.proto.grpc.metric_exporter import OTLPMetricExporter

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.text import url_host
from gpuyard.kube import proxies
from gpuyard.kubeletplugin.config import OtlpSettings
from gpuyard.kubeletplugin.metrics.otlp.connection import (
    TIMEOUT_SECONDS,
    Accepted,
    ExportError,
    GatewayConnection,
)
from gpuyard.kubeletplugin.metrics.otlp.credentials import Credentials

# RESOURCE_EXHAUSTED is retryable too, but only if the gateway sends a RetryInfo with it.
_RETRYABLE_CODES = (
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.ABORTED,
    grpc.StatusCode.OUT_OF_RANGE,
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DATA_LOSS,
)
# gRPC has no status code for a bad certificate. This pattern chooses only the words of our own message.
_CERTIFICATE_FAILURE = re.compile("CERTIFICATE_VERIFY_FAILED|verification (check )?failed", re.IGNORECASE)


class GrpcConnection(GatewayConnection):
    def __init__(self, settings: OtlpSettings, credentials: Credentials) -> None:
        url = urlsplit(settings.endpoint)
        uses_tls = url.scheme == "https"
        address = f"{url_host(url.hostname or '')}:{url.port or (443 if uses_tls else 80)}"
        # gRPC always needs a tunnel, so it takes HTTPS_PROXY even where it does not use TLS.
        proxy = proxies.from_environment(f"https://{address}")
        if proxy and not proxy.name.startswith("http://"):
            raise GpuyardError(f"gRPC cannot use the proxy {proxy.name}, since it speaks no TLS to a proxy")
        channel_options = [
            ("grpc.http_proxy", proxy.url) if proxy else ("grpc.enable_http_proxy", 0),
            # A shared pool would carry one channel's reconnection back-off over to the next channel.
            ("grpc.use_local_subchannel_pool", 1),
        ]
        if settings.server_name:
            channel_options.append(("grpc.ssl_target_name_override", settings.server_name))
        options: dict[str, Any] = {
            "endpoint": f"dns:///{address}",
            "insecure": not uses_tls,
            "credentials": _channel_credentials(credentials) if uses_tls else None,
            "headers": credentials.headers,
            "timeout": TIMEOUT_SECONDS,
            "compression": grpc.Compression.NoCompression,
            "channel_options": tuple(channel_options),
            # No error has this code, so the exporter never retries. An empty list would mean its defaults.
            "retryable_error_codes": [grpc.StatusCode.OK],
        }
        self._recorder = _OutcomeRecorder(proxies.describe_proxy(proxy))
        super().__init__(
            _with_interceptor(OTLPMetricExporter, self._recorder)(**options),
            _with_interceptor(OTLPLogExporter, self._recorder)(**options),
        )

    def _take_outcome(self) -> Accepted | ExportError | None:
        outcome = self._recorder.outcome
        self._recorder.outcome = None
        return outcome


class _OutcomeRecorder(grpc.UnaryUnaryClientInterceptor):
    def __init__(self, via_proxy: str) -> None:
        self.outcome: Accepted | ExportError | None = None
        self._via_proxy = via_proxy

    def intercept_unary_unary(
        self, continuation: Callable[..., Any], client_call_details: grpc.ClientCallDetails, request: Any
    ) -> Any:
        call = continuation(client_call_details, request)
        error = call.exception()
        if error is None:
            self.outcome = Accepted.from_response(call.result())
        elif isinstance(error, grpc.RpcError):
            self.outcome = self._export_error(call)
        else:
            self.outcome = ExportError("gRPC refuses one of the headers", retryable=True)
        return call

    def _export_error(self, call: grpc.Call) -> ExportError:
        code = call.code()
        delay = _retry_delay(call)
        retryable = code in _RETRYABLE_CODES or (
            code is grpc.StatusCode.RESOURCE_EXHAUSTED and delay is not None
        )
        if _CERTIFICATE_FAILURE.search(call.details() or ""):
            message = f"its certificate{self._via_proxy} is refused"
        else:
            message = f"the call{self._via_proxy} ended with {code.name}"
        return ExportError(message, retryable=retryable, retry_after=delay if retryable else None)


def _with_interceptor(exporter_class: Any, interceptor: _OutcomeRecorder) -> Any:
    """Return a subclass of the exporter whose calls pass through the interceptor.

    The exporter has no public way to see a response, so this overrides the method that opens its channel.
    """

    class InterceptedExporter(exporter_class):  # type: ignore[misc]
        def _initialize_channel_and_stub(self) -> None:
            super()._initialize_channel_and_stub()
            self._client = self._stub(grpc.intercept_channel(self._channel, interceptor))

    return InterceptedExporter


def _retry_delay(call: grpc.Call) -> float | None:
    """Return the delay of the gateway's RetryInfo, which is in the status details or in its own trailer."""
    trailers: dict[str, Any] = dict(call.trailing_metadata() or ())
    with suppress(DecodeError):
        status = Status.FromString(trailers.get("grpc-status-details-bin", b""))
        encoded = [detail.value for detail in status.details if detail.Is(RetryInfo.DESCRIPTOR)]
        if "google.rpc.retryinfo-bin" in trailers:
            encoded.append(trailers["google.rpc.retryinfo-bin"])
        if encoded:
            delay = RetryInfo.FromString(encoded[0]).retry_delay
            return float(delay.seconds + delay.nanos / 1e9)
    return None


def _channel_credentials(credentials: Credentials) -> grpc.ChannelCredentials:
    credentials.ssl_context()  # This explains a bad file. gRPC would only say that it cannot connect.
    ca = credentials.ca
    system_ca_file = ssl.get_default_verify_paths().cafile
    if not ca and system_ca_file:  # gRPC would use a bundle of its own in place of the system's.
        ca = Path(system_ca_file).read_bytes()
    return grpc.ssl_channel_credentials(ca, credentials.key, credentials.certificate)
