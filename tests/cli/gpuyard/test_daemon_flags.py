"""A daemon refuses a bad flag at its start, names it, and quotes no secret."""

import pytest
from typer.testing import CliRunner

from gpuyard.cli.gpuyard.main import app

AGENT = ["agent", "--node-name=a"]
CONTROLLER = ["controller", "--namespace=a"]


@pytest.mark.parametrize(
    ("command", "flag", "value"),
    [
        (AGENT, "--policy-config", "{"),
        (AGENT, "--policy-config", '{"vendors": ["amd"]}'),
        ([*AGENT, "--no-vendor-metrics=intel"], "--vendor-metrics", "intel"),
        (AGENT, "--mode", "both"),
        (AGENT, "--vendors", "amd"),
        (AGENT, "--allow-ids", "0x56c0"),
        (AGENT, "--deny-ids", "intel:56c0"),
        (AGENT, "--by-path", "intel:some"),
        (AGENT, "--hardware-xids", "79,x"),
        ([*AGENT, "--hardware-xids=13"], "--ignored-xids", "13"),
        (AGENT, "--no-vendor-metrics", "amd"),
        *(
            (AGENT, "--otlp-endpoint", url)
            for url in ("gateway:4317", "http://a:99999", "https://me:hunter2@a")
        ),
        (AGENT, "--otlp-header", "Authorization=Bearer hunter2"),
        ([*AGENT, "--otlp-protocol=grpc"], "--otlp-header", "key-bin=/file"),
        ([*AGENT, "--otlp-endpoint=http://a"], "--otlp-ca", "/file"),
        ([*AGENT, "--otlp-endpoint=https://a"], "--otlp-client-cert", "/file"),
        (CONTROLLER, "--namespace", "a/b"),
        (CONTROLLER, "--kubelet-root", "var/lib/kubelet"),
        (CONTROLLER, "--agent-resources", "[1]"),
        (CONTROLLER, "--namespace-labels", "a"),
        (CONTROLLER, "--kueue-config", "a,b=c"),
    ],
)
def test_a_bad_flag_is_refused_by_name(command, flag, value):
    result = CliRunner().invoke(
        app, [*command, "--kubeconfig=/absent", f"{flag}={value}"], env={"TERM": "dumb"}
    )
    assert result.exit_code == 2
    assert flag in result.output
    assert "hunter2" not in result.output
