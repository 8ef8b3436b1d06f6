"""The environment variables that gpuyard takes over from gpuid."""

import pytest

from gpuyard.api.errors import GpuyardError
from gpuyard.domain import export_destinations
from gpuyard.inventory.gpuid import settings
from gpuyard.kube.leader_election import LeaseTiming

HTTP = {"EXPORTER_TYPE": "http", "HTTP_ENDPOINT": "https://example.com"}
POSTGRES = {"EXPORTER_TYPE": "postgres"} | {f"POSTGRES_{n}": "x" for n in ("HOST", "USER", "PASSWORD", "DB")}
ELECTION = {"LEADER_ELECTION": "1", "POD_NAME": "pod"}


def read(**variables):
    return settings.read({"CLUSTER_NAME": "east"} | variables)


def test_the_defaults_are_gpuids():
    assert read() == settings.GpuidSettings(
        exporter="stdout",
        destination=export_destinations.Stdout(),
        cluster="east",
        namespace="gpu-operator",
        selector="app=nvidia-device-plugin-daemonset",
        container="nvidia-device-plugin",
        workers=16,
        timeout=30,
        resync=0,
        qps=50,
        burst=100,
        port=8080,
        kubeconfig=None,
        election=None,
    )


def test_the_defaults_for_leader_election_are_gpuids():
    expected = settings.LeaderElectionSettings("gpuid", "gpuid-leader", "pod", LeaseTiming(15, 10, 2))
    assert read(**ELECTION).election == expected


def test_the_defaults_for_postgres_are_gpuids():
    assert read(**POSTGRES).destination == export_destinations.Postgres(
        "x", "x", "x", "x", 5432, "require", "gpu", False
    )


@pytest.mark.parametrize(("text", "level"), [("WARN", "warning"), ("loud", "info")])
def test_the_log_level_is_read_leniently(text, level):
    assert settings.log_level({"LOG_LEVEL": text}) == level


@pytest.mark.parametrize(
    ("text", "seconds"), [("1m30s", 90), ("500ms", 0.5), (" 1.5h\r\n", 5400), ("0", 0), ("", 0)]
)
def test_durations_have_gos_syntax(text, seconds):
    assert read(RESYNC=text).resync == seconds


@pytest.mark.parametrize(
    ("name", "value", "others"),
    [
        *((name, " ", {}) for name in ("CLUSTER_NAME", "NAMESPACE", "LABEL_SELECTOR", "CONTAINER")),
        ("EXPORTER_TYPE", "kafka", {}),
        *(("WORKERS", value, {}) for value in ("0", "101", "many", "1_0")),
        *(("TIMEOUT", value, {}) for value in ("30", "0", "11m", "1d", "9" * 30 + "h")),
        ("RESYNC", "-1s", {}),
        *(("QPS", value, {}) for value in ("0", "nan", "-1", "200")),
        ("SERVER_PORT", "80", {}),
        ("LEADER_ELECTION", "yes", {}),
        ("POD_NAME", "", ELECTION),
        ("LEASE_RENEW_DEADLINE", "15s", ELECTION),
        ("HTTP_ENDPOINT", "me:hunter2@example.com", HTTP),
        ("HTTP_TIMEOUT", "soon", HTTP),
        *(
            (f"POSTGRES_{name}", value, POSTGRES)
            for name, value in (("PORT", "x"), ("TABLE", "a;b"), ("CA_CERT", "/ca.crt"), ("PASSWORD", ""))
        ),
        ("S3_BUCKET", "", {"EXPORTER_TYPE": "s3"}),
    ],
)
def test_a_bad_value_is_refused_by_name(name, value, others):
    with pytest.raises(GpuyardError, match=name) as caught:
        read(**others | {name: value})
    assert "hunter2" not in str(caught.value)
