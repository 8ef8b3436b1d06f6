"""A cluster that runs the last release's chart and code is upgraded to today's."""

import json
import os
import shutil
import sys
from functools import partial

import pytest

from e2e.sandbox import chart, last_release, product_image
from e2e.sandbox.http_receiver import HttpReceiver
from e2e.sandbox.kubeapi import PHYSICAL_GPUS, pods
from e2e.sandbox.manifests import opaque, request
from e2e.sandbox.names import FLEX, INTEL, NVIDIA_GPU, SLOTS
from e2e.sandbox.node_env import NodeEnv
from e2e.sandbox.nodes import CONTROL_PLANE_ADDRESS
from e2e.sandbox.waiting import NotYet, until, until_equal
from e2e.suites.chart.release import (
    POLICY,
    WITH_INVENTORY,
    add_volume,
    component_pods,
    host_root_flag,
    kubectl_gpu,
    logged_problems,
    wait_for_policy,
    wait_ready,
)
from e2e.suites.scenario import Scenario
from gpuyard.api.crds import definitions
from gpuyard.api.errors import GpuyardError
from gpuyard.kube.conditions import conditions_by_type
from gpuyard.simulator import models
from gpuyard.simulator.host import SimulatedHost
from tests.support.claim_configs import mps

CHASSIS = "1821225190001"
DAEMONS = ("agent", "controller")
LABELS_SET_BY_HAND = ("tier", "gpuyard.dev/exclude")
LIST_MODULES = """
import gpuyard, pathlib
package = pathlib.Path(gpuyard.__path__[0])
print(*sorted(str(path.relative_to(package.parent)) for path in package.rglob("*.py")))
"""
STORAGE_CLASSES = "/apis/storage.k8s.io/v1/storageclasses"
TENANTS = ("plain", "training", "transcoding")


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    if why := last_release.why_unavailable():
        # A skip would let a CI job with a shallow checkout pass for ever.
        (pytest.fail if os.environ.get("CI") else pytest.skip)(why)
    return last_release.LastRelease(tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="class")
def node(release, node, tmp_path):
    """The suite's node, with nothing left that today's code has written."""
    cluster = node.cluster
    if cluster.helm("list", "--short"):
        cluster.helm("uninstall", "gpuyard", "--wait")
    names = (f"crd/{name}" for name in definitions())
    cluster.kubectl("delete", "--ignore-not-found", "--wait=false", *names, "namespace/gpuyard")
    node.sandbox.ctr("images", "import", release.image())
    for folder in (node.state_dir, *node.sandbox.kubelet_root.glob("gpuyard*")):
        shutil.rmtree(folder, ignore_errors=True)
    machine = models.machine("h100:5,flex170", "released")
    for card in machine.cards[:5]:
        card.nvml["chassis_serial"] = CHASSIS
    node.host = SimulatedHost.create(node.sandbox.folder / tmp_path.name, machine)
    until("the namespace to go", lambda: not node.api.exists("/api/v1/namespaces/gpuyard"))
    node.api.create("/api/v1/namespaces", {"metadata": {"name": "gpuyard"}})
    # The sandbox has GKE's rule, for which that release's users had to make a quota themselves.
    scope = {"scopeName": "PriorityClass", "operator": "In", "values": ["system-node-critical"]}
    quota = {"metadata": {"name": "by-hand"}, "spec": {"scopeSelector": {"matchExpressions": [scope]}}}
    node.api.create("/api/v1/namespaces/gpuyard/resourcequotas", quota)
    return node


@pytest.fixture(scope="class")
def sink(node):
    """An HTTP receiver that refuses exports until a test lets it take them."""
    with node.cluster.space.network():
        receiver = HttpReceiver(CONTROL_PLANE_ADDRESS)
    receiver.status = 503
    yield receiver
    receiver.stop()


def old_plugin(node, release, *arguments):
    """Run the last release's `kubectl gpu`."""
    program = (sys.executable, "-c", "from gpuyard.cli.kubectl.main import main; main()")
    kubeconfig = f"--kubeconfig={node.cluster.kubeconfig}"
    try:
        return node.cluster.space.run(
            "env", f"PYTHONPATH={release.python_path}", *program, *arguments, kubeconfig
        )
    except GpuyardError as error:
        raise NotYet(str(error)) from None


def timeline(plugin):
    """Return each allocation, fault and cordon in the history, with the fields that an upgrade must keep."""
    entries = json.loads(plugin("history", f"--chassis={CHASSIS}", "--output=json"))["entries"]
    return sorted(
        (entry["kind"], entry.get("pod", ""), entry["slot"], entry["start"], entry["end"] or "open")
        for entry in entries
        if entry["kind"] in ("hold", "fault", "cordon")
    )


def physical_gpus(node):
    return {
        item["metadata"]["name"]: {
            "uid": item["metadata"]["uid"],
            "labels": {key: item["metadata"]["labels"].get(key) for key in LABELS_SET_BY_HAND},
            "phase": item["status"]["phase"],
            "faults": [
                (fault["id"], fault["kind"], fault["since"]) for fault in item["status"].get("faults", ())
            ],
        }
        for item in node.api.get(PHYSICAL_GPUS)["items"]
    }


def containers(node):
    """Return what would change if a tenant's container were restarted or replaced."""
    statuses = {name: node.pod(name)["status"]["containerStatuses"][0] for name in TENANTS}
    return {
        name: (status["containerID"], status["state"], node.gpu_device_nodes(name))
        for name, status in statuses.items()
    }


class TestDefaultHistory(Scenario):
    """The history of an installation that has no volume for it."""

    def record_and_delete_node(self, name, plugin):
        """Let a node with a fault join and be deleted, and return its card's serial."""
        guest = NodeEnv(self.cluster, self.cluster.add_bare_node(name, CONTROL_PLANE_ADDRESS))
        guest.host = SimulatedHost.create(guest.sandbox.folder / "host", models.machine("l4", name))
        guest.bind_token_to_node()
        guest.start_agent()
        guest.host.fault(SLOTS[0], "lost,silent")
        serial = guest.host.machine.cards[0].nvml["serial"]
        until("its fault", lambda: "Lost" in plugin("history", serial))
        guest.stop_agents()
        self.node.api.delete(f"/api/v1/nodes/{name}")
        until("its end", lambda: "before it was deleted" in plugin("history", serial))
        return serial

    def wait_for_backup(self, *words):
        def message():
            found = (
                conditions_by_type(self.node.api.get(POLICY)).get("HistoryPersistent", {}).get("message", "")
            )
            if not all(word in found for word in words):
                raise NotYet(found)
            return found

        until("the backup", message)

    def faults(self, serial):
        answer = json.loads(self.new_cli("history", serial, "--output=json"))
        return [entry["fault"] for entry in answer["entries"] if "fault" in entry], answer["incomplete"]

    def test_the_last_release_records_a_node_that_is_then_deleted(self, cluster, node, release, sink):
        self.cluster = cluster
        self.node = node
        exporters = [{"name": "assets", "type": "http", "http": {"endpoint": sink.url}}]
        # No agent runs as a pod, so only the controller's store has what a deleted node recorded.
        cluster.helm(
            *("install", "gpuyard", release.chart, "--set=policy.spec.nodeSelector.no=node"),
            f"--set=image.repository={last_release.REPOSITORY},image.tag={last_release.COMMIT}",
            f"--set-json=policy.spec.inventory.exporters={json.dumps(exporters)}",
        )

        self.new_cli = partial(kubectl_gpu, node)
        self.serials = [self.record_and_delete_node("before", partial(old_plugin, node, release))]

    def test_after_the_upgrade_it_is_backed_up_on_the_node_while_no_volume_binds(self, cluster, node):
        # Nothing serves this class, so the backup's claim stays Pending.
        default = {"storageclass.kubernetes.io/is-default-class": "true"}
        storage_class = {
            "metadata": {"name": "slow", "annotations": default},
            "provisioner": "example.com/none",
        }
        node.api.create(STORAGE_CLASSES, storage_class)
        image = "--set=image.repository=gpuyard,image.tag="
        cluster.helm("upgrade", "gpuyard", chart.CHART, image, "--reuse-values", "--wait")
        self.wait_for_backup("on the node node-0", "unbound immediate PersistentVolumeClaims")
        node.api.delete(f"{STORAGE_CLASSES}/slow")

    def test_it_outlives_the_controllers_pod(self, cluster, node):
        self.serials.append(self.record_and_delete_node("after", self.new_cli))
        hours = json.loads(self.new_cli("usage", "--since=1h", "--output=json"))

        (controller,) = component_pods(node, "controller")
        cluster.kubectl("delete", "pod", "--namespace=gpuyard", controller["metadata"]["name"])
        for serial in self.serials:
            until_equal(lambda serial=serial: until("an answer", lambda: self.faults(serial)), (["Lost"], []))
        assert json.loads(self.new_cli("usage", "--since=1h", "--output=json"))["hours"] == hours["hours"]
        assert "Incomplete: The record begins at" in self.new_cli("usage", "--since=1h")

    def test_the_waiting_exports_are_delivered(self, sink):
        sink.status = 204
        until_equal(lambda: sorted(record["gpu"] for record in sink.records()), sorted(self.serials))

    def test_the_backup_moves_to_a_volume_once_one_binds(self, node):
        add_volume(node, "backup", storageClassName="slow")
        self.wait_for_backup("on the claim gpuyard-history-backup")
        until_equal(lambda: len(component_pods(node, "history-backup")), 1)
        on_node = node.sandbox.kubelet_root / "gpuyard-history"
        on_volume = node.sandbox.folder / "backup"
        assert not (on_node / "store/history.db").exists()
        assert (on_volume / "store/history.db").exists()


def mps_containers(node):
    statuses = [
        status for pod in component_pods(node, "mps") for status in pod["status"].get("containerStatuses", ())
    ]
    return [status["containerID"] for status in statuses if "running" in status["state"]]


class TestUpgradeUnderLoad(Scenario):
    """An upgrade with running pods, a fault, a cordon, patches to the policy and waiting exports."""

    def test_the_agent_runs_the_last_releases_code(self, cluster, node, release, sink):
        self.cards = node.host.machine.cards
        add_volume(node, "released")
        self.old_cli = partial(old_plugin, node, release)
        self.new_cli = partial(kubectl_gpu, node)
        exporters = [{"name": "assets", "type": "http", "http": {"endpoint": sink.url}}]
        cluster.helm(
            *("install", "gpuyard", release.chart, host_root_flag(node), *WITH_INVENTORY),
            f"--set=image.repository={last_release.REPOSITORY},image.tag={last_release.COMMIT}",
            "--set=policy.spec.resourceRegistration=dp",
            f"--set-json=policy.spec.inventory.exporters={json.dumps(exporters)}",
        )
        self.first_agent = wait_ready(node)
        inside = ("exec", "--namespace=gpuyard", self.first_agent["name"], "--", "python", "-c", LIST_MODULES)
        assert cluster.kubectl(*inside).split() == sorted(
            str(path.relative_to(release.python_path)) for path in release.python_path.rglob("*.py")
        )

    def test_the_last_release_records_a_pod_before_its_journal_is_lost(self, node):
        # The node's journal is lost after this pod and these exports, so only the volume knows of them.
        until("the device plugin", lambda: node.allocatable().get(NVIDIA_GPU))
        node.run_pod_with_limits("finished", {NVIDIA_GPU: 1})
        node.delete_pod("finished")
        until("its end to be on record", lambda: [end for *_, end in timeline(self.old_cli) if end != "open"])
        for path in node.state_dir.glob("journal.db*"):
            path.unlink()
        node.api.delete(f"{pods('gpuyard')}/{self.first_agent['name']}")
        until("another agent", lambda: wait_ready(node)["name"] != self.first_agent["name"])

    def test_the_last_release_records_what_the_upgrade_must_keep(self, cluster, node):
        names = sorted(physical_gpus(node))
        node.api.patch(f"{PHYSICAL_GPUS}/{names[0]}", {"metadata": {"labels": {"tier": "gold"}}})
        node.api.patch(
            f"{PHYSICAL_GPUS}/{names[2]}", {"metadata": {"labels": {"gpuyard.dev/exclude": "true"}}}
        )
        node.host.fault(SLOTS[3], "xid=79")
        self.old_cli("cordon", self.cards[4].nvml["serial"], "--reason=RMA-882")
        until("two GPUs to be left", lambda: node.allocatable().get(NVIDIA_GPU) == 2)
        node.run_pod_with_limits("plain", {NVIDIA_GPU: 1})

        # The release's docs advise both of these patches.
        cluster.kubectl(
            "patch", "gpupolicy", "default", "--type=merge", '-p={"spec": {"resourceRegistration": "dra"}}'
        )
        self.old_cli("upgrade", "pause")
        node.create_pod("training", config=[opaque(mps())])
        node.create_pod("transcoding", request(INTEL))
        for name in TENANTS:
            node.wait_running(name)

        def recorded():
            found = timeline(self.old_cli)
            wanted = [
                ("cordon", ""),
                ("fault", ""),
                *(("hold", f"default/{name}") for name in ("finished", "plain", "training")),
            ]
            if [entry[:2] for entry in found] != wanted:
                raise NotYet(found)
            return found

        self.history = until("all of that to be on record", recorded)
        until("the fault in the status", lambda: physical_gpus(node)[names[3]]["faults"])
        node.wait_for_devices([*node.allocated_devices("training"), FLEX[5]])
        self.old_containers = containers(node)
        self.old_gpus = physical_gpus(node)
        self.old_devices = sorted(node.devices())
        self.old_claims = node.prepared_claims()
        self.old_agent = wait_ready(node)
        self.old_mps = until("the MPS pod's status", lambda: mps_containers(node))

    def test_the_upgrade_replaces_both_daemons(self, cluster, node):
        upgrade = ("upgrade", "gpuyard", chart.CHART, "--set=image.repository=gpuyard,image.tag=")
        cluster.helm(*upgrade, "--reuse-values", "--dry-run=server")
        neighbour = "--set=policy.spec.disruption.maxUnavailable=2"
        self.notes = cluster.helm(*upgrade, "--reset-then-reuse-values", neighbour, "--wait")
        until("the new agent", lambda: wait_ready(node)["name"] != self.old_agent["name"])
        self.agent = wait_ready(node)
        until_equal(
            lambda: [
                pod["spec"]["containers"][0]["image"]
                for name in DAEMONS
                for pod in component_pods(node, name)
            ],
            [product_image.IMAGE] * 2,
        )

    def test_the_policy_keeps_its_patches(self, node):
        spec = node.api.get(POLICY)["spec"]
        assert spec["resourceRegistration"] == "dra"
        assert "policy.spec.resourceRegistration" in self.notes
        assert spec["disruption"]["paused"] is True
        assert spec["disruption"]["maxUnavailable"] == 2

    def test_no_pod_or_gpu_is_disturbed(self, node):
        for condition in ("CRDCurrent", "HistoryPersistent", "HistoryReady"):
            wait_for_policy(node, condition)
        assert containers(node) == self.old_containers
        assert physical_gpus(node) == self.old_gpus
        assert sorted(node.devices()) == self.old_devices
        assert node.prepared_claims() == self.old_claims
        assert "GPU-" in node.shell("training", "nvidia-smi -L")

    def test_a_claim_keeps_its_mps_daemon(self, node):
        # The policy does not allow MPS, yet the claim keeps its daemon, and a successor has no privilege.
        assert mps_containers(node) == self.old_mps
        node.api.delete(pods("gpuyard"), labelSelector="app.kubernetes.io/name=gpuyard-mps")
        until("another MPS pod", lambda: mps_containers(node) not in ([], self.old_mps))
        until("its daemon", lambda: node.shell("training", "cat $CUDA_MPS_PIPE_DIRECTORY/control"))
        assert "hostPID" not in component_pods(node, "mps")[0]["spec"]

    def test_the_history_is_unchanged(self):
        assert until("the history", lambda: timeline(self.new_cli)) == self.history

    def test_the_waiting_exports_are_delivered(self, sink):
        sink.status = 204
        sources = {f"gpuyard/{pod['name']}" for pod in (self.first_agent, self.old_agent, self.agent)}
        wanted = {(source, card.nvml["serial"]) for source in sources for card in self.cards[:5]}
        until_equal(lambda: wanted - {(record["source"], record["gpu"]) for record in sink.records()}, set())

    def test_the_new_agent_frees_what_the_old_one_prepared(self, node):
        # Every GPU is in use, faulty, excluded or cordoned, until the new agent frees one.
        node.create_pod("next")
        node.wait_unschedulable("next")
        freed = node.gpu_device_nodes("training")
        node.delete_pod("training")
        node.wait_running("next")
        assert node.gpu_device_nodes("next") == freed

        def still_open():
            return [entry[:2] for entry in timeline(self.new_cli) if entry[-1] == "open"]

        until_equal(
            still_open, [("cordon", ""), ("fault", ""), ("hold", "default/next"), ("hold", "default/plain")]
        )

    def test_the_new_agent_has_logged_no_error(self, node):
        assert [line for line in logged_problems(node, self.agent) if line["level"] != "WARNING"] == []
