"""OTLP, from an agent to a gateway on loopback."""

import asyncio
import logging
import socket

import pytest
import trustme

from e2e.sandbox.names import GPU, SLOTS
from e2e.sandbox.waiting import until
from e2e.suites.scenario import Scenario
from gpuyard.kubeletplugin.config import OtlpSettings
from gpuyard.kubeletplugin.metrics.otlp import pusher
from tests.support.otlp_gateway import OtlpGateway, attributes

both = pytest.mark.parametrize("protocol", ["http", "grpc"])


@pytest.fixture(scope="class")
def gateway(env):
    def make(*arguments, **options):
        server = OtlpGateway(*arguments, **options)
        env.callback(server.stop)
        return server

    return make


def start(env, protocol, url, *flags):
    node = env.add_node("h100,b60")
    node.start_agent(f"--otlp-endpoint={url}", f"--otlp-protocol={protocol}", "--otlp-interval=0.2", *flags)
    return node


def failures(node):
    return sum(node.metric_values("gpuyard_agent_otlp_requests_total", result="failure"))


class PushSteps(Scenario):
    def test_metrics_arrive(self, env, gateway, tmp_path):
        self.token = tmp_path / "token"
        self.token.write_bytes("Bearer hunter-1\r\n".encode("utf-8-sig"))
        self.server = gateway(self.protocol)
        self.node = start(env, self.protocol, self.server.url, f"--otlp-header=Authorization={self.token}")
        # The driver then asks for no recovery, whose Xid 154 would be a second series.
        self.node.host.fault(SLOTS[0], "xid=79,action=0")
        xids = until("the Xid", lambda: self.server.metric("gpuyard_gpu_xid_errors_total")).sum
        (point,) = xids.data_points
        assert xids.is_monotonic is True
        assert point.as_double == 1
        assert attributes(point)["serial"] == self.node.serials()[0]
        temperatures = self.server.metric("gpuyard_gpu_temperature_celsius").gauge.data_points
        assert {attributes(point)["vendor"] for point in temperatures} == {"nvidia", "intel"}
        calls = self.server.metric("gpuyard_agent_call_duration_seconds").histogram.data_points[0]
        assert len(calls.bucket_counts) == len(calls.explicit_bounds) + 1
        assert (
            attributes(self.server.metrics[0].resource_metrics[0].resource)["k8s.node.name"] == self.node.name
        )

    def test_log_lines_arrive(self):
        (line,) = until(
            "its line", lambda: [x for x in self.server.lines() if x.body.string_value.startswith("Xid 79")]
        )
        assert line.severity_text == "WARNING"
        assert attributes(line)["gpu"] == SLOTS[0]

    def test_a_header_can_be_rotated(self):
        assert self.server.headers[0]["authorization"] == "Bearer hunter-1"

        self.token.write_text("hunter-2\nX-Smuggled: 1")
        self.node.agent.logged("the header Authorization is not one line")
        self.token.write_text("hunter-3")
        until("the new value", lambda: self.server.headers[-1]["authorization"] == "hunter-3")

    def test_the_header_is_never_shown(self, env):
        said = (
            self.node.agent.process.log.read_text()
            + self.node.agent.get("/metrics").text
            + str(self.server.lines())
        )
        assert "hunter" not in said + env.all_visible_text()


class TestPushOverHttp(PushSteps):
    protocol = "http"


class TestPushOverGrpc(PushSteps):
    protocol = "grpc"


class TlsSteps(Scenario):
    def issue(self, issuer):
        issued = issuer.issue_cert("agent.example")
        issued.cert_chain_pems[0].write_to_path(self.files[1])
        issued.private_key_pem.write_to_path(self.files[2])

    def test_a_wrong_authority_is_refused(self, env, gateway, tmp_path):
        self.authority = trustme.CA()
        self.clients = trustme.CA()
        self.files = [tmp_path / name for name in ("ca", "crt", "key")]

        trustme.CA().cert_pem.write_to_path(self.files[0])
        self.issue(trustme.CA())
        self.certificate = self.authority.issue_cert("gateway.example")
        self.server = gateway(self.protocol, self.certificate)
        flags = [
            f"--otlp-{flag}={file}"
            for flag, file in zip(("ca", "client-cert", "client-key"), self.files, strict=True)
        ]
        self.node = start(env, self.protocol, self.server.url, *flags, "--otlp-server-name=gateway.example")
        self.node.agent.logged("its certificate is refused")
        assert self.server.metrics == self.server.logs == []

    def test_a_rotated_authority_is_used(self):
        pems = [ca.cert_pem.bytes().decode() for ca in (trustme.CA(), self.authority)]
        bundle = "\ufeff# Zürich\n" + "".join(pems)
        self.files[0].write_text(bundle, newline="\r\n")
        until(
            "the first line, which was kept",
            lambda: any("listening" in str(line) for line in self.server.lines()),
        )

    def test_a_rotated_client_certificate_is_used(self, gateway):
        self.server.stop()
        mutual = gateway(self.protocol, self.certificate, self.clients, port=self.server.port)
        before = failures(self.node)
        until("several refusals", lambda: failures(self.node) > before + 4)
        assert mutual.metrics == []
        self.issue(self.clients)
        until("mutual TLS", lambda: mutual.metric("gpuyard_gpu_healthy"))


class TestTlsOverHttp(TlsSteps):
    protocol = "http"


class TestTlsOverGrpc(TlsSteps):
    protocol = "grpc"


def test_a_name_that_differs_is_refused_unless_any_server_is_trusted(env, gateway, tmp_path):
    authority = trustme.CA()
    file = tmp_path / "ca"
    authority.cert_pem.write_to_path(file)
    server = gateway("http", authority.issue_cert("gateway.example"))
    start(env, "http", server.url, f"--otlp-ca={file}").agent.logged("IP address mismatch")
    start(env, "http", server.url, "--otlp-insecure-skip-verify")
    until("the metrics", lambda: server.metric("gpuyard_gpu_healthy"))


@both
def test_a_gateway_that_never_answers_holds_up_no_prepare(env, protocol):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        node = start(env, protocol, f"http://127.0.0.1:{silent.getsockname()[1]}")
        silent.settimeout(60)
        with silent.accept()[0]:
            assert not node.prepare(node.allocate("claim", GPU[0])).error
            assert "OTLP" not in node.agent.get("/readyz").text
            assert node.agent.get("/healthz").is_success


def test_only_the_newest_lines_are_kept_for_a_gateway_that_is_away(gateway, caplog):
    server = gateway("http")
    server.stop()
    caplog.set_level(logging.INFO, "gpuyard.test")

    async def run():
        settings = OtlpSettings(server.url, False, {}, None, None, None, None, False, 600)
        otlp = pusher.OtlpPusher(settings, "node", list)
        for number in range(pusher.MAX_LINES + 500):
            logging.getLogger("gpuyard.test").info("%d %s", number, "x" * 5000)
        running = asyncio.create_task(otlp.loop.run())
        await otlp.loop.run_and_wait()
        back = gateway("http", port=server.port)
        await otlp.loop.run_and_wait()
        running.cancel()
        await otlp.finish()
        lines = [line.body.string_value for line in back.lines() if line.severity_text == "INFO"]
        return lines, {sample.name: sample.value for family in otlp.collect() for sample in family.samples}

    lines, counters = asyncio.run(run())
    assert lines[0].split()[0] == "500"
    assert max(map(len, lines)) == 2048
    assert counters["gpuyard_agent_otlp_dropped_log_lines_total"] == 500
