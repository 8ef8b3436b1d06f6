"""`ControllerEnv`: the controller's processes, the ClusterPolicy that they reconcile, and the history."""

import subprocess
from collections.abc import Callable, Sequence
from typing import Any

from e2e.sandbox.cluster import Cluster
from e2e.sandbox.controller import Controller
from e2e.sandbox.daemon import FORKED, KUBECTL_GPU
from e2e.sandbox.kubeapi import AGENTS, EVENTS, LEASE, POLICIES
from e2e.sandbox.manifests import policy
from e2e.sandbox.metrics import parse_samples
from e2e.sandbox.waiting import NotYet, until, until_equal
from gpuyard.api.json_types import Json

NO_NODE = {"no": "node"}
"""A node selector that keeps the agents' DaemonSet off every node, for tests that run agents as processes."""


class ControllerEnv:
    """Runs controllers as processes with the chart's account, on a cluster whose chart has no replica."""

    daemon: Controller
    """The controller that was launched last."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._api = cluster.api
        self.daemons: list[Controller] = []
        self.flags = ["--resync-interval=600", "--lease-duration=90"]
        """Every controller gets these. With so long a resync, whatever a test sees is due to a watch."""

    # The processes

    def launch(self, *flags: str, **options: Any) -> Controller:
        """Start a controller process, without waiting for it."""
        if not self._running():
            self._api.delete(LEASE)  # Otherwise it would wait for the Lease of a killed leader to expire.
        options.setdefault("command", [FORKED])
        self.daemon = Controller(self._cluster, *self.flags, *flags, **options)
        self.daemons.append(self.daemon)
        return self.daemon

    def start(self, *flags: str, **options: Any) -> Controller:
        """Start a controller process, and wait until it is ready."""
        self.launch(*flags, **options).wait_ready()
        return self.daemon

    def start_with_policy(self, mode: str = "dra", **inventory: Any) -> None:
        """Start a controller and create a policy, for tests that run the agents as processes."""
        self.start()
        inventory = {"clusterName": "east"} | inventory
        self.create_policy(resourceRegistration=mode, nodeSelector=NO_NODE, inventory=inventory)

    def stop(self) -> None:
        """Stop every controller, and fail if one exits with an error or has logged a traceback."""
        failed = [daemon for daemon in self._running() if daemon.process.stop()]
        assert not failed, failed[0].process.log.read_text()[-3000:]
        for daemon in self.daemons:
            assert not daemon.tracebacks(), daemon.tracebacks()[0]

    def _running(self) -> list[Controller]:
        return [daemon for daemon in self.daemons if daemon.process.running()]

    # The policy

    def create_policy(self, name: str = "default", **spec: Any) -> Json:
        """Create a policy, and return its status once the controller has reconciled it."""
        self._api.create(POLICIES, policy(name, **spec))
        return self.policy_status(name)

    def change_policy(self, name: str = "default", **spec: Any) -> Json:
        """Merge `spec` into a policy, and return its status once the controller has reconciled it."""
        self._api.patch(f"{POLICIES}/{name}", {"spec": spec})
        return self.policy_status(name)

    def delete_policies(self) -> None:
        """Delete every policy, and wait until a controller has removed what it made for them."""
        self._api.delete(POLICIES)
        if self._api.get(POLICIES)["items"] and not self._running():
            self.start()
        until("the policies to go", lambda: not self._api.get(POLICIES)["items"])

    def policy_status(self, name: str = "default") -> Json:
        """Wait until the status is that of the policy's current generation, and return it."""

        def status() -> Json | None:
            body = self._api.get(f"{POLICIES}/{name}")
            is_current = body["status"]["observedGeneration"] == body["metadata"]["generation"]
            return body["status"] if is_current else None

        return until("the controller to reconcile the policy", status)

    def conditions(self, name: str = "default") -> dict[str, Json]:
        """Return the policy's conditions by type."""
        status = self._api.get(f"{POLICIES}/{name}")["status"]
        return {condition["type"]: condition for condition in status.get("conditions", [])}

    def wait_for_condition(
        self, condition_type: str, reason: str, saying: str = "", name: str = "default"
    ) -> Json:
        """Wait until that condition of the policy has `reason`, and `saying` in its message."""

        def condition() -> Json:
            found = self.conditions(name).get(condition_type, {})
            if found.get("reason") != reason or saying not in found["message"]:
                raise NotYet(found)
            return found

        return until(f"{condition_type} to be {reason}, saying {saying!r}", condition)

    def wait_for_event(self, reason: str) -> Json:
        def events() -> list[Json]:
            return list(self._api.get(EVENTS, fieldSelector=f"reason={reason}")["items"])

        return until(f"an Event {reason}", events)[-1]

    def agent_pod_spec(self) -> Json:
        """Return the pod spec of the agents' DaemonSet."""
        return dict(self._api.get(AGENTS)["spec"]["template"]["spec"])

    # Logs and metrics

    def metric_by_label(self, name: str, label: str, **labels: str) -> dict[str, float]:
        """Return the values of a metric, keyed by the value of `label`."""
        samples = parse_samples(self.daemon.get("/metrics").text, name, **labels)
        return {sample.labels[label]: sample.value for sample in samples}

    def wait_for_label_patches(self, node_name: str, wanted: int) -> None:
        """Wait until the controller has logged that many patches of the node's labels."""

        def patches() -> int:
            lines = self.daemon.logs()
            return sum(line["msg"] == "labelled" and line.get("node") == node_name for line in lines)

        until_equal(patches, wanted)

    def exported_records(self) -> list[Json]:
        """Return the records that the stdout exporter of any controller has printed."""
        lines = [line for daemon in self.daemons for line in daemon.logs()]
        return [line for line in lines if line["msg"] == "gpu serial number reading"]

    # The history

    def history_port(self) -> int:
        return self.daemon.port("history")

    def history(self, done: Callable[[list[Json]], object] = bool, **query: str) -> list[Json]:
        """Query the history until `done` accepts its entries, and return them."""

        def entries() -> list[Json]:
            response = self.daemon.get("/v1/history", "history", params=query)
            if not response.is_success or not done(response.json()["entries"]):
                raise NotYet(response.text)
            return list(response.json()["entries"])

        return until("the history", entries)

    def query_with_plugin(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        """Run `kubectl gpu` against the controller's history port, with no access to the API server."""
        port = f"--local-port={self.history_port()}"
        return self._cluster.space.call(KUBECTL_GPU, *arguments, port, KUBECONFIG="/nowhere")


def entries_of_kind(entries: Sequence[Json], kind: str, *fields: str) -> list[tuple[Any, ...]]:
    """Return these fields of each history entry of that kind."""
    return [tuple(entry.get(field) for field in fields) for entry in entries if entry["kind"] == kind]
