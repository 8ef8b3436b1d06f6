"""OTLP, from an agent to a gateway on loopback."""

import asyncio
import logging
import socket

import pytest
import trustme

from e2e.sandbox.cluster_env import serials
from e2e.sandbox.names import GPU, SLOTS
from e2e.sandbox.waiting import until
from gpuyard.kubeletplugin.config import OtlpSettings
from gpuyard.kubeletplugin.metrics.otlp import pusher
from tests.support.otlp_gateway import OtlpGateway, attributes

both = pytest.mark.parametrize("protocol", ["http", "grpc"])


@pytest.fixture
def gateway(site):
    def make(*arguments, **options):
        site.callback((made := OtlpGateway(*arguments, **options)).stop)
        return made

    return make


def start(site, protocol, url, *flags):
    rig = site.node("h100,b60")
    rig.start(f"--otlp-endpoint={url}", f"--otlp-protocol={protocol}", "--otlp-interval=0.2", *flags)
    return rig


def failures(rig):
    return sum(rig.values("gpuyard_agent_otlp_requests_total", result="failure"))


@both
def test_metrics_and_logs_arrive_with_a_header_that_can_be_rotated_and_is_never_shown(
    site, gateway, protocol, tmp_path
):
    (token := tmp_path / "token").write_bytes("Bearer hunter-1\r\n".encode("utf-16"))
    server = gateway(protocol)
    rig = start(site, protocol, server.url, f"--otlp-header=Authorization={token}")
    rig.host.fault(SLOTS[0], "xid=79")
    xids = until("the Xid", lambda: server.metric("gpuyard_gpu_xid_errors_total")).sum
    (point,) = xids.data_points
    assert (xids.is_monotonic, point.as_double, attributes(point)["serial"]) == (True, 1, serials(rig)[0])
    temperatures = server.metric("gpuyard_gpu_temperature_celsius").gauge.data_points
    assert {attributes(point)["vendor"] for point in temperatures} == {"nvidia", "intel"}
    calls = server.metric("gpuyard_agent_call_duration_seconds").histogram.data_points[0]
    assert len(calls.bucket_counts) == len(calls.explicit_bounds) + 1
    assert attributes(server.metrics[0].resource_metrics[0].resource)["k8s.node.name"] == rig.node.name
    (line,) = until(
        "its line", lambda: [x for x in server.lines() if x.body.string_value.startswith("Xid 79")]
    )
    assert (line.severity_text, attributes(line)["gpu"]) == ("WARNING", SLOTS[0])
    assert server.headers[0]["authorization"] == "Bearer hunter-1"

    token.write_text("hunter-2\nX-Smuggled: 1")
    rig.agent.logged("the header Authorization is not one line")
    token.write_text("hunter-3")
    until("the new value", lambda: server.headers[-1]["authorization"] == "hunter-3")
    said = rig.agent.process.log.read_text() + rig.agent.get("/metrics").text + str(server.lines())
    assert "hunter" not in said + site.everything_said()


@both
def test_tls_refuses_a_wrong_authority_and_takes_rotated_ones_and_client_certificates(
    site, gateway, protocol, tmp_path
):
    authority, clients, files = trustme.CA(), trustme.CA(), [tmp_path / name for name in ("ca", "crt", "key")]

    def issue(issuer):
        own = issuer.issue_cert("agent.example")
        own.cert_chain_pems[0].write_to_path(files[1])
        own.private_key_pem.write_to_path(files[2])

    trustme.CA().cert_pem.write_to_path(files[0])
    issue(trustme.CA())
    server = gateway(protocol, certificate := authority.issue_cert("gateway.example"))
    flags = [
        f"--otlp-{flag}={file}" for flag, file in zip(("ca", "client-cert", "client-key"), files, strict=True)
    ]
    rig = start(site, protocol, server.url, *flags, "--otlp-server-name=gateway.example")
    rig.agent.logged("its certificate is refused")
    assert server.metrics == server.logs == []

    bundle = f"\ufeff# Zürich\n{trustme.CA().cert_pem.bytes().decode()}{authority.cert_pem.bytes().decode()}"
    files[0].write_text(bundle, newline="\r\n")
    until("the first line, which was kept", lambda: any("listening" in str(line) for line in server.lines()))

    server.stop()
    mutual, before = gateway(protocol, certificate, clients, port=server.port), failures(rig)
    until("several refusals", lambda: failures(rig) > before + 4)
    assert mutual.metrics == []
    issue(clients)
    until("mutual TLS", lambda: mutual.metric("gpuyard_gpu_healthy"))


def test_a_name_that_differs_is_refused_unless_any_server_is_trusted(site, gateway, tmp_path):
    (authority := trustme.CA()).cert_pem.write_to_path(file := tmp_path / "ca")
    server = gateway("http", authority.issue_cert("gateway.example"))
    start(site, "http", server.url, f"--otlp-ca={file}").agent.logged("IP address mismatch")
    start(site, "http", server.url, "--otlp-insecure-skip-verify")
    until("the metrics", lambda: server.metric("gpuyard_gpu_healthy"))


@both
def test_a_gateway_that_never_answers_holds_up_no_prepare(site, protocol):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        rig = start(site, protocol, f"http://127.0.0.1:{silent.getsockname()[1]}")
        silent.settimeout(60)
        with silent.accept()[0]:
            assert not rig.prepare(rig.allocate("claim", GPU[0])).error
            assert "OTLP" not in rig.agent.get("/readyz").text
            assert rig.agent.get("/healthz").is_success


def test_only_the_newest_lines_are_kept_for_a_gateway_that_is_away(gateway, caplog):
    (server := gateway("http")).stop()
    caplog.set_level(logging.INFO, "gpuyard.test")

    async def run():
        settings = OtlpSettings(server.url, False, {}, None, None, None, None, False, 600)
        own = pusher.OtlpPusher(settings, "node", list)
        for number in range(pusher.MAX_LINES + 500):
            logging.getLogger("gpuyard.test").info("%d %s", number, "x" * 5000)
        running = asyncio.create_task(own.loop.run())
        await own.loop.run_and_wait()
        back = gateway("http", port=server.port)
        await own.loop.run_and_wait()
        running.cancel()
        await own.finish()
        return [line.body.string_value for line in back.lines() if line.severity_text == "INFO"], list(
            own.series()
        )

    lines, series = asyncio.run(run())
    assert (lines[0].split()[0], max(map(len, lines)), series[0][2]) == ("500", 2048, 500)
