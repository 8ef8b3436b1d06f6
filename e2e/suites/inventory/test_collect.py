"""`gpuyard inventory collect`, with the overlays' own account, on pods that have an `nvidia-smi`."""

import json
import os
import signal
from itertools import count

import httpx
import pytest

from e2e.sandbox import programs
from e2e.sandbox.daemon import FORKED
from e2e.sandbox.kubeapi import pods
from e2e.sandbox.manifests import SLEEP_FOREVER
from e2e.sandbox.processes import free_ports
from e2e.sandbox.waiting import NotYet, until, until_equal
from e2e.suites.inventory.gpuid_labels import SERIAL_LABELS, serial_labels
from e2e.suites.scenario import Scenario

OVERLAYS = programs.PROJECT / "deploy/collect"
LEASE = "/apis/coordination.k8s.io/v1/namespaces/gpuid/leases/gpuid-leader"
TWO_CHASSIS = "<nvidia_smi_log>{}</nvidia_smi_log>".format(
    "".join(
        f"<gpu><serial>{serial}</serial><platformInfo><chassis_serial_number>{chassis}"
        "</chassis_serial_number></platformInfo></gpu>"
        for chassis, serial in (("c1", "2"), ("c1", ""), ("N/A", "3"))
    )
)

_numbers = count()


class Collectors:
    def __init__(self, cluster, node, folder):
        self.cluster = cluster
        self.api = cluster.api
        self.node = node
        self._folder = folder
        self.started = []
        self.node_path = f"/api/v1/nodes/{node.name}"
        token = self.api.create("/api/v1/namespaces/gpuid/serviceaccounts/gpuid/token", {"spec": {}})[
            "status"
        ]["token"]
        self._kubeconfig = cluster.write_kubeconfig("gpuid", token)

    def start(self, **env):
        (port,) = free_ports(1)
        usual = {"KUBECONFIG": str(self._kubeconfig), "CLUSTER_NAME": "east", "NAMESPACE": "default"}
        env = usual | {"SERVER_PORT": str(port)} | env
        process = self.cluster.space.start(
            f"collect-{next(_numbers)}", FORKED, "inventory", "collect", env=env
        )
        process.get = lambda path: _get(f"http://127.0.0.1:{port}{path}")
        self.started.append(process)
        return process

    def plugin(self, name, script):
        """A pod whose nvidia-smi runs `script`, which can be changed from outside."""
        folder = self._folder / name
        folder.mkdir()
        smi = folder / "nvidia-smi"
        smi.write_text(f"#!/bin/sh\n{script}\n")
        smi.chmod(0o755)
        container = {
            "name": "nvidia-device-plugin",
            "image": "busybox:1.37",
            "command": ["sh", "-c", SLEEP_FOREVER],
            "env": [{"name": "PATH", "value": "/driver:/bin:/usr/bin"}],
            "volumeMounts": [{"name": "driver", "mountPath": "/driver"}],
        }
        spec = {
            "nodeName": self.node.name,
            "containers": [container],
            "volumes": [{"name": "driver", "hostPath": {"path": str(folder)}}],
            "terminationGracePeriodSeconds": 0,
        }
        metadata = {"name": name, "labels": {"app": "nvidia-device-plugin-daemonset"}}
        self.api.create(pods("default"), {"metadata": metadata, "spec": spec})
        return folder

    def labels(self):
        return self.api.get(self.node_path)["metadata"]["labels"]


def _get(url):
    try:
        return httpx.get(url, trust_env=False, verify=False)
    except httpx.TransportError as error:
        raise NotYet(error) from None


def logged(process, message):
    lines = map(json.loads, process.log.read_text().split("\n")[:-1])
    return [line for line in lines if line["msg"] == message]


@pytest.fixture(scope="module")
def account(cluster):
    cluster.kubectl("create", "namespace", "gpuid")
    cluster.kubectl("label", "namespace", "gpuid", "pod-security.kubernetes.io/warn=restricted")
    for overlay in ("stdout", "http", "postgres", "s3"):
        cluster.kubectl(
            "apply", "--dry-run=server", "--warnings-as-errors", "--server-side", "-k", OVERLAYS / overlay
        )
    cluster.kubectl("apply", "-k", OVERLAYS / "stdout", "--selector=app!=gpuid")


@pytest.fixture(scope="class")
def collectors(cluster, shared_kubelet, account, network, tmp_path):
    yield (collectors := Collectors(cluster, shared_kubelet, tmp_path))
    assert not any(process.stop() for process in collectors.started if process.running())
    cluster.api.delete(pods("default"))
    cluster.api.delete(LEASE)
    ours = dict.fromkeys(key for key in collectors.labels() if key.startswith("gpuid."))
    cluster.api.patch(collectors.node_path, {"metadata": {"labels": ours}})


def test_real_captures_give_gpuids_output_at_any_log_level(collectors, real_capture):
    captures = {name: real_capture(name).read_bytes() for name in SERIAL_LABELS}
    collectors.api.patch(collectors.node_path, {"metadata": {"labels": {"gpuid.github.com.example/x": "y"}}})
    process = collectors.start(LOG_LEVEL="WARN")
    for name, capture in captures.items():
        folder = collectors.plugin(name, 'echo "a warning" >&2; cat /driver/xml')
        (folder / "xml").write_bytes(capture)

        def records(source=f"default/{name}"):
            return [line for line in logged(process, "gpu serial number reading") if line["source"] == source]

        serials = [value for key, value in SERIAL_LABELS[name].items() if key.startswith("gpu-")]
        until("the records", lambda: [record["gpu"] for record in records()] == serials)  # noqa: B023
        until_equal(lambda: serial_labels(collectors.labels()), SERIAL_LABELS[name])
        chassis = SERIAL_LABELS[name].get("chassis", "unknown")
        assert {(r["cluster"], r["node"], r["machine"], r["chassis"]) for r in records()} == {
            ("east", "node-0", "na", chassis)
        }
    assert collectors.labels()["gpuid.github.com.example/x"] == "y"
    until(
        "the count",
        lambda: 'gpuid_export_success_total{node="node-0",pod="h100"} 1.0' in process.get("/metrics").text,
    )


class TestRetries(Scenario):
    def test_a_failing_exec_is_retried(self, collectors, receiver):
        receiver.status = 503
        self.process = collectors.start(EXPORTER_TYPE="http", HTTP_ENDPOINT=receiver.url, RESYNC="200ms")
        collectors.plugin("empty", "echo '<nvidia_smi_log></nvidia_smi_log>'")
        self.folder = collectors.plugin("flaky", "echo run >>/driver/runs; cat /driver/xml || exit 9")

        def wait_for_error(text):
            until(
                text,
                lambda: any(text in line["err"] for line in logged(self.process, "failed to process pod")),
            )

        wait_for_error("exit code 9")
        (self.folder / "xml").write_text(TWO_CHASSIS)
        wait_for_error("answered 503")

    def test_a_failing_sink_is_retried(self, collectors, receiver):
        self.runs = (self.folder / "runs").read_text()
        receiver.status = 200
        until("the export", lambda: logged(self.process, "export completed"))
        assert [(record["chassis"], record["gpu"]) for record in receiver.records()] == [
            ("c1", "2"),
            ("unknown", "3"),
        ]
        assert serial_labels(collectors.labels()) == {
            "gpu-0": "3",
            "chassis-1": "c1",
            "chassis-1-gpu-1": "2",
            "chassis-count": "1",
        }

    def test_a_pod_is_read_only_once(self, collectors, receiver):
        collectors.api.patch(f"{pods('default')}/flaky", {"metadata": {"annotations": {"a": "change"}}})
        collectors.plugin("later", f"echo '{TWO_CHASSIS}'")
        until("the later pod", lambda: len(receiver.posts) == 2)
        self.metrics = self.process.get("/metrics").text
        assert (self.folder / "runs").read_text() == self.runs
        assert 'pod="empty"' not in self.metrics

    def test_the_failures_are_counted(self):
        assert 'gpuid_export_failure_total{node="node-0",pod="flaky"}' in self.metrics


class TestLeaderElection(Scenario):
    def test_only_the_leader_exports(self, collectors, postgres, s3):
        timing = {
            "LEASE_DURATION": "10s",
            "LEASE_RENEW_DEADLINE": "8s",
            "LEASE_RETRY_PERIOD": "500ms",
            "LEADER_ELECTION": "T",
        }
        self.database = {
            "EXPORTER_TYPE": "postgres",
            "POSTGRES_HOST": "127.0.0.1",
            "POSTGRES_PORT": str(postgres.port),
            "POSTGRES_USER": "admin",
            "POSTGRES_PASSWORD": postgres.PASSWORD,
            "POSTGRES_DB": postgres.database,
            "POSTGRES_SSLMODE": "disable",
            "POSTGRES_AUTO_MIGRATE": "tRue",
        }
        bucket = {
            "EXPORTER_TYPE": "s3",
            "S3_BUCKET": s3.bucket,
            "AWS_ENDPOINT_URL_S3": s3.endpoint,
            "AWS_ACCESS_KEY_ID": s3.ADMIN[0],
            "AWS_SECRET_ACCESS_KEY": s3.ADMIN[1],
            "AWS_CONFIG_FILE": os.devnull,
        }
        collectors.plugin("plugin", f"echo '{TWO_CHASSIS}'")
        self.first = collectors.start(POD_NAME="first", **timing, **self.database)
        until("the leader's export", lambda: logged(self.first, "export completed"))
        assert postgres.query(postgres.database, "SELECT count(*) FROM gpu") == [(2,)]
        self.second = collectors.start(POD_NAME="second", **timing, **bucket)
        until(
            "the follower",
            lambda: self.second.get("/readyz").is_success and self.second.get("/healthz").is_success,
        )
        assert collectors.api.get(LEASE)["spec"]["holderIdentity"][:6] == "first_"
        assert s3.objects(s3.bucket) == {}

    def test_the_next_leader_exports_after_an_interrupt(self, s3):
        assert self.first.stop(signal.SIGINT) == 0
        until("the next leader's export", lambda: s3.objects(s3.bucket))

    def test_a_lost_lease_exits_with_1(self, collectors):
        collectors.api.patch(LEASE, {"spec": {"holderIdentity": "usurper"}})
        assert self.second.wait() == 1

    def test_a_bad_setting_exits_with_2(self, collectors):
        for env, complaint in (
            ({"LABEL_SELECTOR": "a b c"}, "LABEL_SELECTOR"),
            (self.database | {"POSTGRES_USER": "x"}, "password"),
        ):
            assert (failed := collectors.start(**env)).wait() == 2
            assert complaint in logged(failed, "cannot start")[0]["err"]
