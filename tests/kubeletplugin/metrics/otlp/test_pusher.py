"""The OTLP specification's retry rules, against a gateway on loopback that answers as it is told to."""

import asyncio
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from email.utils import formatdate
from types import SimpleNamespace

import grpc
import pytest
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import (
    ExportLogsServiceRequest,
    ExportLogsServiceResponse,
)
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceRequest,
    ExportMetricsServiceResponse,
)

from gpuyard.domain.metric_families import counter, gauge
from gpuyard.kubeletplugin.config import OtlpSettings
from gpuyard.kubeletplugin.metrics.otlp import pusher as pusher_module
from gpuyard.kubeletplugin.metrics.otlp.pusher import OtlpPusher
from gpuyard.runtime.metrics import CallMetrics
from tests.support.http_servers import Responder

SECRET = "Bearer hunter2"
LINE = "the line under test"
INTERVAL = 600
DROPPED = "gpuyard_agent_otlp_dropped_log_lines_total"
REQUESTS = "gpuyard_agent_otlp_requests_total"
Code = grpc.StatusCode
both_protocols = pytest.mark.parametrize("protocol", ["http", "grpc"])


@dataclass
class Answer:
    status: int | Code | None = None
    """None is a success."""
    headers: tuple = ()
    body: bytes = b""


def retry_info(seconds):
    status = Status()
    status.details.add().Pack(RetryInfo(retry_delay={"seconds": seconds}))
    return (("grpc-status-details-bin", status.SerializeToString()),)


class PusherEnv:
    """A pusher and its gateway. Every failure that the gateway answers with echoes the secret header."""

    def __init__(self, protocol, stack, token_file):
        self.answers = {"metrics": Answer(), "logs": Answer()}
        self.requests = {"metrics": [], "logs": []}
        self.tokens = []
        self.families = [gauge("temperature", "Help.", [({}, 40)])]
        self.token_file = token_file
        token_file.write_text(SECRET)
        port = self._serve_grpc(stack) if protocol == "grpc" else self._serve_http(stack)
        settings = OtlpSettings(
            endpoint=f"http://127.0.0.1:{port}",
            grpc=protocol == "grpc",
            headers={"Authorization": token_file},
            ca_file=None,
            certificate=None,
            key=None,
            server_name=None,
            skip_verify=False,
            interval=INTERVAL,
        )
        self._runner = stack.enter_context(asyncio.Runner())
        self.pusher = OtlpPusher(settings, "node", lambda: self.families)
        stack.callback(lambda: self._runner.run(self.pusher.finish()))
        self._task = None
        logging.getLogger("gpuyard.test").warning(LINE)

    def push(self):
        async def run_once():
            self._task = self._task or asyncio.create_task(self.pusher.loop.run())
            await self.pusher.loop.run_and_wait()

        self._runner.run(run_once())

    def deliveries(self):
        """Return how often the line under test has reached the gateway."""
        requests = map(ExportLogsServiceRequest.FromString, self.requests["logs"])
        records = [r for request in requests for r in request.resource_logs[0].scope_logs[0].log_records]
        return [record.body.string_value for record in records].count(LINE)

    def last_metrics(self):
        request = ExportMetricsServiceRequest.FromString(self.requests["metrics"][-1])
        return request.resource_metrics[0].scope_metrics[0].metrics

    def value(self, name, **labels):
        samples = [sample for family in self.pusher.collect() for sample in family.samples]
        return sum(sample.value for sample in samples if sample.name == name and sample.labels == labels)

    def _receive(self, signal, body, token):
        self.requests[signal].append(body)
        self.tokens.append(token)
        return self.answers[signal]

    def _serve_http(self, stack):
        def respond(method, path, headers, body):
            answer = self._receive(path.removeprefix("/v1/"), body, headers["Authorization"])
            return (
                answer.status or 200,
                dict(answer.headers),
                SECRET.encode() if answer.status else answer.body,
            )

        return stack.enter_context(Responder(respond)).server_port

    def _serve_grpc(self, stack):
        def service(signal):
            def export(body, context):
                answer = self._receive(signal, body, dict(context.invocation_metadata())["authorization"])
                if answer.status:
                    context.set_trailing_metadata(answer.headers)
                    context.abort(answer.status, f"bad header {SECRET}")
                return answer.body

            name = f"opentelemetry.proto.collector.{signal}.v1.{signal.title()}Service"
            handlers = {"Export": grpc.unary_unary_rpc_method_handler(export)}
            return grpc.method_handlers_generic_handler(name, handlers)

        server = grpc.server(
            stack.enter_context(ThreadPoolExecutor(1)), [service("metrics"), service("logs")]
        )
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        stack.callback(server.stop, 0)
        return port


@pytest.fixture
def env(protocol, tmp_path):
    with ExitStack() as stack:
        yield PusherEnv(protocol, stack, tmp_path / "token")


@pytest.fixture
def clock(monkeypatch):
    """Stop the pusher's monotonic clock at `clock.now`."""
    stopped = SimpleNamespace(now=1000.0, time_ns=time.time_ns)
    stopped.monotonic = lambda: stopped.now
    monkeypatch.setattr(pusher_module, "time", stopped)
    return stopped


RETRYABLE = [
    *(("http", Answer(status)) for status in (429, 502, 503, 504)),
    *(
        ("grpc", Answer(Code[name]))
        for name in ("CANCELLED", "DEADLINE_EXCEEDED", "ABORTED", "OUT_OF_RANGE", "UNAVAILABLE", "DATA_LOSS")
    ),
    ("grpc", Answer(Code.RESOURCE_EXHAUSTED, retry_info(0))),
    ("http", Answer(503, (("Retry-After", "soon"),))),
    ("grpc", Answer(Code.UNAVAILABLE, (("google.rpc.retryinfo-bin", b"\xff"),))),
]
NOT_RETRYABLE = [
    *(("http", Answer(status)) for status in (307, 400, 401, 404, 413, 500)),
    ("http", Answer(500, (("Retry-After", "60"),))),
    *(
        ("grpc", Answer(Code[name]))
        for name in ("INVALID_ARGUMENT", "UNAUTHENTICATED", "INTERNAL", "UNKNOWN", "RESOURCE_EXHAUSTED")
    ),
]


@pytest.mark.parametrize(("protocol", "failure"), RETRYABLE)
def test_lines_are_sent_again_after_a_retryable_failure(env, failure):
    env.answers["logs"] = failure
    env.push()
    assert env.deliveries() == 1
    env.answers["logs"] = Answer()
    env.push()
    assert env.deliveries() == 2
    assert env.value(DROPPED) == 0


@pytest.mark.parametrize(("protocol", "failure"), NOT_RETRYABLE)
def test_lines_are_dropped_after_any_other_failure(env, failure):
    env.answers["logs"] = failure
    env.push()
    assert env.value(DROPPED) == 1
    assert env.value(REQUESTS, signal="logs", result="failure") == 1
    env.answers["logs"] = Answer()
    env.push()
    assert env.deliveries() == 1
    assert env.pusher.loop.problem is None


@pytest.mark.parametrize(
    ("protocol", "make_failure"),
    [
        ("http", lambda: Answer(429, (("Retry-After", "120"),))),
        ("http", lambda: Answer(503, (("Retry-After", formatdate(time.time() + 120, usegmt=True)),))),
        ("grpc", lambda: Answer(Code.RESOURCE_EXHAUSTED, retry_info(120))),
        (
            "grpc",
            lambda: Answer(
                Code.UNAVAILABLE,
                (("google.rpc.retryinfo-bin", RetryInfo(retry_delay={"seconds": 120}).SerializeToString()),),
            ),
        ),
    ],
)
@pytest.mark.parametrize("signal", ["metrics", "logs"])
def test_nothing_is_sent_until_the_gateways_delay_has_passed(env, clock, signal, make_failure):
    env.answers[signal] = make_failure()
    env.push()
    env.answers[signal] = Answer()
    clock.now += 90
    env.push()
    assert len(env.requests[signal]) == 1
    clock.now += 31
    env.push()
    assert len(env.requests[signal]) > 1
    assert env.pusher.loop.problem is None


@pytest.mark.parametrize("protocol", ["http"])
def test_a_delay_of_years_is_cut_to_an_hour(env, clock):
    env.answers["metrics"] = Answer(429, (("Retry-After", "9" * 400),))
    env.push()
    clock.now += 3601
    env.push()
    assert len(env.requests["metrics"]) == 2


@pytest.mark.parametrize("protocol", ["http"])
def test_pushes_back_off_while_the_gateway_is_unavailable(env, monkeypatch):
    pauses = []
    monkeypatch.setattr(env.pusher.loop, "requeue_after", pauses.append)
    monkeypatch.setattr(pusher_module.random, "uniform", max)
    env.answers["metrics"] = Answer(503)
    for _ in range(3):
        env.push()
    env.answers["metrics"] = Answer()
    env.push()
    assert [pause / INTERVAL for pause in pauses] == [2, 4, 4, 1]


@both_protocols
def test_partly_rejected_lines_are_reported_but_not_sent_again(env, caplog):
    response = ExportLogsServiceResponse(partial_success={"rejected_log_records": 1, "error_message": SECRET})
    env.answers["logs"] = Answer(body=response.SerializeToString())
    env.push()
    env.answers["logs"] = Answer()
    env.push()
    assert env.deliveries() == 1
    assert env.value(DROPPED) == env.value(REQUESTS, signal="logs", result="partial") > 0
    assert caplog.text.count("the OTLP gateway rejected 1 log lines") == 1
    assert "hunter" not in caplog.text


@both_protocols
def test_partly_rejected_metrics_are_counted(env):
    response = ExportMetricsServiceResponse(partial_success={"rejected_data_points": 7})
    env.answers["metrics"] = Answer(body=response.SerializeToString())
    env.push()
    assert len(env.requests["metrics"]) == 1
    assert env.value("gpuyard_agent_otlp_rejected_data_points_total") == 7
    assert env.pusher.loop.problem is None


@pytest.mark.parametrize("protocol", ["http"])
def test_a_success_whose_body_is_not_protobuf_is_a_success(env):
    env.answers["metrics"] = Answer(body=b'{"partialSuccess":{}}')
    env.push()
    assert env.value(REQUESTS, signal="metrics", result="success") == 1


@pytest.mark.parametrize(("protocol", "failure"), [("http", Answer(401)), ("grpc", Answer(Code.UNKNOWN))])
def test_a_header_that_the_gateway_echoes_reaches_no_log(env, failure, capfd):
    records = []
    handler = logging.Handler()
    handler.emit = lambda record: records.append(handler.format(record))
    logging.getLogger().addHandler(handler)
    env.answers = {"metrics": failure, "logs": failure}
    try:
        env.push()
    finally:
        logging.getLogger().removeHandler(handler)
    assert any("cannot push to" in record for record in records)
    assert "hunter" not in "".join([*records, *capfd.readouterr()])


@both_protocols
def test_a_rotated_header_is_used_at_the_next_push(env):
    env.push()
    assert env.tokens[-1] == SECRET
    env.token_file.write_bytes(b"\xef\xbb\xbfBearer rotated\r\n")
    env.push()
    assert env.tokens[-1] == "Bearer rotated"


@pytest.mark.parametrize("protocol", ["http"])
def test_lines_are_kept_while_a_credential_is_missing(env):
    env.token_file.unlink()
    env.push()
    assert "cannot read the header Authorization" in env.pusher.loop.problem
    env.token_file.write_text(SECRET)
    env.push()
    assert env.deliveries() == 1


@pytest.mark.parametrize("protocol", ["http"])
def test_counters_keep_their_prometheus_names(env):
    env.families = [counter(name, "Help.", [({}, 3)]) for name in ("errors_total", "DCGM_FI_DEV_ERRORS")]
    env.push()
    assert [metric.name for metric in env.last_metrics()] == ["errors_total", "DCGM_FI_DEV_ERRORS"]
    assert all(metric.sum.is_monotonic for metric in env.last_metrics())


@pytest.mark.parametrize("protocol", ["http"])
def test_a_histograms_buckets_are_not_cumulative(env):
    calls = CallMetrics("call", "calls", [{"call": "idle"}, {"call": "busy"}])
    for seconds in (0.001, 0.002, 0.02, 100):
        calls.observe("busy", seconds=seconds, errors=0)
    env.families = list(calls.collect())
    env.push()
    idle, busy = env.last_metrics()[0].histogram.data_points
    assert idle.count == 0
    assert busy.count == 4
    assert busy.bucket_counts == [2, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1]
    assert len(busy.explicit_bounds) == 12
    assert busy.sum == pytest.approx(100.023)
