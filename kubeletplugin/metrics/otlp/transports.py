"""One request to the gateway. No error quotes its answer, which may echo a header."""

import re
import ssl
from http import HTTPStatus
from pathlib import Path
from typing import Literal, Protocol
from urllib.parse import urlsplit, urlunsplit

import aiohttp
import grpc

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.text import url_host
from gpuyard.kube import proxies
from gpuyard.kubeletplugin.config import OtlpSettings
from gpuyard.kubeletplugin.metrics.otlp.credentials import Credentials

Signal = Literal["metrics", "logs"]

TIMEOUT_SECONDS = 10


class Unwanted(GpuyardError):
    """The gateway has refused the data itself, so sending it again is no use."""


class Transport(Protocol):
    def __init__(
        self, settings: OtlpSettings, credentials: Credentials, tls: ssl.SSLContext | None
    ) -> None: ...

    async def send(self, signal: Signal, body: bytes) -> None: ...

    async def close(self) -> None: ...


class Http:
    def __init__(self, settings: OtlpSettings, credentials: Credentials, tls: ssl.SSLContext | None) -> None:
        self._url = urlsplit(settings.endpoint)
        self._server_name = settings.server_name
        self._headers = [
            (name, value) for name, value in credentials.headers if name.lower() != "content-type"
        ]
        proxy = proxies.from_environment(settings.endpoint)
        self._route = proxies.describe_proxy(proxy)
        connector = aiohttp.TCPConnector(ssl=tls or True)
        self._session = aiohttp.ClientSession(
            connector=connector,
            timeout=aiohttp.ClientTimeout(total=TIMEOUT_SECONDS),
            proxy=proxy.url if proxy else None,
        )

    async def send(self, signal: Signal, body: bytes) -> None:
        url = urlunsplit(self._url._replace(path=f"{self._url.path.rstrip('/')}/v1/{signal}"))
        try:
            async with self._session.post(
                url,
                data=body,
                headers=[*self._headers, ("Content-Type", "application/x-protobuf")],
                server_hostname=self._server_name,
                allow_redirects=False,
            ) as response:
                status = response.status
        except TimeoutError:
            raise GpuyardError(f"no answer{self._route} within {TIMEOUT_SECONDS} s") from None
        except aiohttp.ClientConnectorCertificateError as error:
            why = getattr(error.certificate_error, "verify_message", "")
            raise GpuyardError(f"its certificate{self._route} is refused: {why}") from None
        except aiohttp.ClientOSError as error:
            raise GpuyardError(f"the connection{self._route} failed: {error.strerror}") from None
        except aiohttp.ClientHttpProxyError as error:
            raise GpuyardError(f"the connection{self._route} was refused with {error.status}") from None
        except (aiohttp.ClientError, ValueError) as error:
            raise GpuyardError(f"the request{self._route} failed: {type(error).__name__}") from None
        if status // 100 != 2:
            refused = status in (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
            raise (Unwanted if refused else GpuyardError)(f"it answered {status}{self._route}")

    async def close(self) -> None:
        await self._session.close()


class Grpc:
    def __init__(self, settings: OtlpSettings, credentials: Credentials, tls: ssl.SSLContext | None) -> None:
        url = urlsplit(settings.endpoint)
        address = f"{url_host(url.hostname or '')}:{url.port or (443 if tls else 80)}"
        target = f"dns:///{address}"
        # A shared pool would carry one channel's back-off over to the next.
        options: list[tuple[str, object]] = [("grpc.use_local_subchannel_pool", 1)]
        options += [("grpc.ssl_target_name_override", settings.server_name)] if settings.server_name else []
        # gRPC always needs a tunnel, so it takes HTTPS_PROXY even where it does not use TLS.
        proxy = proxies.from_environment(f"https://{address}")
        if proxy and not proxy.name.startswith("http://"):
            raise GpuyardError(f"gRPC cannot use the proxy {proxy.name}, since it speaks no TLS to a proxy")
        options.append(("grpc.http_proxy", proxy.url) if proxy else ("grpc.enable_http_proxy", 0))
        self._route = proxies.describe_proxy(proxy)
        self._metadata = tuple((name.lower(), value) for name, value in credentials.headers)
        if not tls:
            self._channel = grpc.aio.insecure_channel(target, options)
            return
        authority = credentials.authority or _system_authorities()
        secured = grpc.ssl_channel_credentials(authority, credentials.key, credentials.certificate)
        self._channel = grpc.aio.secure_channel(target, secured, options)

    async def send(self, signal: Signal, body: bytes) -> None:
        method = f"/opentelemetry.proto.collector.{signal}.v1.{signal.title()}Service/Export"
        call: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary(method)
        try:
            await call(body, metadata=self._metadata, timeout=TIMEOUT_SECONDS)
        except grpc.aio.AioRpcError as error:
            if re.search(
                "CERTIFICATE_VERIFY_FAILED|verification (check )?failed", error.details() or "", re.I
            ):
                raise GpuyardError(f"its certificate{self._route} is refused") from None
            refused = error.code() in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED)
            raise (Unwanted if refused else GpuyardError)(
                f"the call{self._route} ended with {error.code().name}"
            ) from None
        except (ValueError, grpc.aio.BaseError):
            raise GpuyardError("gRPC refuses one of the headers") from None

    async def close(self) -> None:
        await self._channel.close()


def _system_authorities() -> bytes | None:
    """gRPC would use a bundle of its own."""
    file = ssl.get_default_verify_paths().cafile
    return Path(file).read_bytes() if file else None
