"""Every client that leaves the process treats certificates and proxies as a Go program would."""

import asyncio
import base64
import os
import ssl
from contextlib import ExitStack, aclosing, closing
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from types import SimpleNamespace

import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from gpuyard.api.errors import GpuyardError
from gpuyard.cli.kubectl.shared.image_registry import has_image
from gpuyard.domain import export_destinations
from gpuyard.inventory.serial_records import SerialBatch
from gpuyard.inventory.sinks.sink import open_sink
from gpuyard.kube import streams
from gpuyard.kube.client import Client
from gpuyard.kube.credentials import ClientConfig
from gpuyard.kube.errors import ApiError
from gpuyard.kubeletplugin.config import OtlpSettings
from gpuyard.kubeletplugin.metrics.otlp.gateway import GatewayClient
from gpuyard.kubeletplugin.pods import lister
from tests.support.http_servers import ConnectProxy, Responder
from tests.support.otlp_gateway import OtlpGateway

BATCH = SerialBatch("east", "node", "machine", "source", [("chassis", "serial")], 0)
# Linux delivers this address to loopback, but the rules for proxies do not count it as loopback.
ADDRESS = "0.0.0.0"
NAME = "server.test"


def answer(method, path, headers, body):
    if path.startswith("/bucket") and method == "GET":
        return 404, {}, b""
    if "/exec" in path:
        return 418, {}, b""
    return 200, {}, b"" if method == "PUT" else b'{"metadata": {}, "object": {}, "items": []}\n'


def loader(url, authority):
    async def load():
        return ClientConfig(host=url, ssl_ca_cert=str(authority))

    return load


async def api_server(url, authority):
    async with aclosing(await Client.from_loader(loader(url, authority), 30)) as client:
        await client.get("/api")
        assert len([event async for event in client.watch("/api", {"watch": 1}, 30)]) == 2


async def api_session(url, authority):
    """Execs, port-forwards and kopf's watches all use the client's other session."""
    async with aclosing(await Client.from_loader(loader(url, authority), 30)) as client:
        with pytest.raises(ApiError) as caught:
            await streams.PodStreams(client, "default", "pod").exec("main", ["true"], 100)
        if caught.value.status != 418:
            raise caught.value


async def kubelet(url, authority):
    assert await lister._ask_kubelet(loader(url, authority), 30) == []


async def http_sink(url, authority):
    with closing(open_sink(export_destinations.Http(url))) as sink:
        sink.send([BATCH])


async def s3_sink(url, authority):
    with closing(
        open_sink(export_destinations.S3("bucket", endpoint=url, keys=("key", "secret", None)))
    ) as sink:
        sink.send([BATCH])


async def registry(url, authority):
    if not await has_image(f"{url.removeprefix('https://')}/driver:1", 30):
        raise GpuyardError("it cannot be told whether the registry has the image")


async def otlp_http(url, authority, *, grpc=False):
    with closing(
        GatewayClient(OtlpSettings(url, grpc, {}, authority, None, None, None, False, 15))
    ) as client:
        await client.export([])


async def otlp_grpc(url, authority):
    await otlp_http(url, authority, grpc=True)


PROXIED = [api_server, api_session, http_sink, s3_sink, otlp_http, otlp_grpc, registry]
CLIENTS = [*PROXIED, kubelet]


@pytest.fixture
def connect(monkeypatch, tmp_path):
    """It starts a server with `certificate`, and has the client call it while trusting only `trusted`."""
    for name in [name for name in os.environ if name.upper().endswith(("_PROXY", "_CA_BUNDLE"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("SSL_CERT_FILE", str(authority := tmp_path / "ca.pem"))
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))

    def run(client, host, certificate, trusted):
        authority.write_bytes(trusted)
        with ExitStack() as stack:
            if client is otlp_grpc:
                port = (gateway := OtlpGateway("grpc", certificate)).port
                stack.callback(gateway.stop)
            else:
                blobs = certificate.private_key_pem, *certificate.cert_chain_pems
                (file := tmp_path / "server.pem").write_bytes(b"".join(blob.bytes() for blob in blobs))
                port = stack.enter_context(Responder(answer, file)).server_port
            asyncio.run(client(f"https://{host}:{port}", authority))

    return run


@pytest.fixture
def proxy(connect, monkeypatch):
    with ConnectProxy() as tunnel:
        monkeypatch.setenv("HTTPS_PROXY", f"http://me:hunter%32@127.0.0.1:{tunnel.server_port}")
        yield tunnel


@pytest.fixture(scope="module")
def trusted():
    """A server's certificate, and its authority's."""
    authority = trustme.CA()
    return authority.issue_cert(ADDRESS, NAME), authority.cert_pem.bytes()


@pytest.mark.parametrize("client", CLIENTS)
def test_an_intermediate_authority_alone_is_trusted_for_exactly_what_it_issued(connect, client):
    root = trustme.CA()
    intermediate, sibling = root.create_child_ca(), root.create_child_ca()
    connect(client, ADDRESS, intermediate.issue_cert(ADDRESS), intermediate.cert_pem.bytes())
    for wrong in (sibling.issue_cert(ADDRESS), intermediate.issue_cert("other.test")):
        with pytest.raises(GpuyardError, match=r"(?i)certificate|hostname|cannot be told"):
            connect(client, ADDRESS, wrong, intermediate.cert_pem.bytes())


def without_key_identifiers():
    """A server's certificate and its authority's, as older EKS clusters have them."""
    now, (authority_key, key) = datetime.now(UTC), (ec.generate_private_key(ec.SECP256R1()) for _ in "12")

    def issue(subject, public_key, extension):
        issuer, subject = (x509.Name.from_rfc4514_string(f"CN={name}") for name in ("kubernetes", subject))
        valid = now - timedelta(days=1), now + timedelta(days=1)
        builder = x509.CertificateBuilder(issuer, subject, public_key, x509.random_serial_number(), *valid)
        signed = builder.add_extension(extension, critical=False).sign(authority_key, hashes.SHA256())
        return signed.public_bytes(serialization.Encoding.PEM)

    names = x509.SubjectAlternativeName([x509.IPAddress(ip_address(ADDRESS))])
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    server = SimpleNamespace(
        private_key_pem=trustme.Blob(key.private_bytes(*form)),
        cert_chain_pems=[trustme.Blob(issue("server", key.public_key(), names))],
    )
    return server, issue("kubernetes", authority_key.public_key(), x509.BasicConstraints(True, None))


@pytest.mark.parametrize("client", CLIENTS)
def test_an_authority_without_key_identifiers_is_trusted_on_a_strict_python(connect, client, monkeypatch):
    usual = ssl.create_default_context

    def as_python_3_13(*arguments, **options):
        context = usual(*arguments, **options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", as_python_3_13)
    connect(client, ADDRESS, *without_key_identifiers())


def test_the_s3_sink_trusts_only_the_sdks_bundle_if_it_has_one(connect, trusted, monkeypatch, tmp_path):
    intermediate = trustme.CA().create_child_ca()
    intermediate.cert_pem.write_to_path(tmp_path / "bundle")
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "bundle"))
    connect(s3_sink, ADDRESS, intermediate.issue_cert(ADDRESS), trusted[1])
    with pytest.raises(GpuyardError, match="certificate verify failed"):
        connect(s3_sink, ADDRESS, *trusted)


@pytest.mark.parametrize("client", PROXIED)
def test_the_proxy_is_used_except_for_a_range_in_no_proxy(connect, proxy, trusted, client, monkeypatch):
    monkeypatch.setenv("NO_PROXY", f"10.0.0.0/8,{ADDRESS}/8")
    connect(client, ADDRESS, *trusted)
    assert proxy.connects == []
    connect(client, NAME, *trusted)
    login = f"Basic {base64.b64encode(b'me:hunter2').decode()}"
    assert {(target.partition(":")[0], sent) for target, sent in proxy.connects} == {(NAME, login)}


@pytest.mark.parametrize("client", [client for client in PROXIED if client is not registry])
def test_a_proxy_that_refuses_is_named_without_its_password(connect, proxy, trusted, client):
    proxy.refusing = True
    with pytest.raises(
        GpuyardError, match=f"through the proxy http://127.0.0.1:{proxy.server_port}"
    ) as caught:
        connect(client, NAME, *trusted)
    assert "hunter" not in str(caught.value)


def test_the_kubelet_is_never_asked_through_a_proxy(connect, proxy, trusted):
    connect(kubelet, ADDRESS, *trusted)
    assert proxy.connects == []
