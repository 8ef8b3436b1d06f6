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
from e2e.sandbox.names import FLEX, INTEL, NVIDIA_GPU, SLOTS
from e2e.sandbox.node_env import NodeEnv, request
from e2e.sandbox.nodes import CONTROL_PLANE_ADDRESS
from e2e.sandbox.waiting import until, until_equal
from e2e.suites.chart.release import (
    POLICY,
    WITH_INVENTORY,
    add_volume,
    complaints,
    kubectl_gpu,
    running,
    wait_ready,
)
from e2e.suites.partitions.workshop import opaque
from gpuyard.api.crds import definitions
from gpuyard.api.errors import GpuyardError
from gpuyard.kube.conditions import conditions_by_type
from gpuyard.simulator import models
from gpuyard.simulator.host import SimulatedHost
from tests.support.claim_configs import mps

CHASSIS = "1821225190001"
DAEMONS = ("agent", "controller")
HAND_SET = ("tier", "gpuyard.dev/exclude")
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


@pytest.fixture
def rig(release, node, tmp_path):
    """The suite's cluster, with nothing left that today's code has written."""
    cluster = node.cluster
    if cluster.helm("list", "--short"):
        cluster.helm("uninstall", "gpuyard", "--wait")
    names = (f"crd/{name}" for name in definitions())
    cluster.kubectl("delete", "--ignore-not-found", "--wait=false", *names, "namespace/gpuyard")
    node.node.ctr("images", "import", release.image())
    for folder in (node.state_dir, *node.node.kubelet_root.glob("gpuyard*")):
        shutil.rmtree(folder, ignore_errors=True)
    machine = models.machine("h100:5,flex170", "released")
    for card in machine.cards[:5]:
        card.nvml["chassis_serial"] = CHASSIS
    node.host = SimulatedHost.create(node.node.folder / tmp_path.name, machine)
    node.simulated = f"--set=agent.hostRoot={node.host.root}"
    until("the namespace to go", lambda: not node.api.exists("/api/v1/namespaces/gpuyard"))
    node.api.create("/api/v1/namespaces", {"metadata": {"name": "gpuyard"}})
    # The sandbox has GKE's rule, for which that release's users had to make a quota themselves.
    scope = {"scopeName": "PriorityClass", "operator": "In", "values": ["system-node-critical"]}
    quota = {"metadata": {"name": "by-hand"}, "spec": {"scopeSelector": {"matchExpressions": [scope]}}}
    node.api.create("/api/v1/namespaces/gpuyard/resourcequotas", quota)
    return node


@pytest.fixture
def sink(rig):
    """It refuses exports until the test lets it take them."""
    with rig.cluster.space.network():
        receiver = HttpReceiver(CONTROL_PLANE_ADDRESS)
    receiver.status = 503
    yield receiver
    receiver.stop()


def old_plugin(rig, release, *arguments):
    program = (sys.executable, "-c", "from gpuyard.cli.kubectl.main import main; main()")
    kubeconfig = f"--kubeconfig={rig.cluster.kubeconfig}"
    try:
        return rig.cluster.space.run(
            "env", f"PYTHONPATH={release.python_path}", *program, *arguments, kubeconfig
        )
    except GpuyardError as error:
        raise OSError(str(error)) from None


def timeline(plugin):
    """Each hold, fault and cordon, by what must not change about it."""
    entries = json.loads(plugin("history", f"--chassis={CHASSIS}", "--output=json"))["entries"]
    return sorted(
        (entry["kind"], entry.get("pod", ""), entry["slot"], entry["start"], entry["end"] or "open")
        for entry in entries
        if entry["kind"] in ("hold", "fault", "cordon")
    )


def physical_gpus(rig):
    return {
        item["metadata"]["name"]: {
            "uid": item["metadata"]["uid"],
            "labels": {key: item["metadata"]["labels"].get(key) for key in HAND_SET},
            "phase": item["status"]["phase"],
            "faults": [
                (fault["id"], fault["kind"], fault["since"]) for fault in item["status"].get("faults", ())
            ],
        }
        for item in rig.api.get(PHYSICAL_GPUS)["items"]
    }


def containers(rig):
    """A container that was restarted or replaced would have another ID or start."""
    statuses = {name: rig.pod(name)["status"]["containerStatuses"][0] for name in TENANTS}
    return {
        name: (status["containerID"], status["state"], rig.gpu_nodes(name))
        for name, status in statuses.items()
    }


def test_the_default_history_outlives_an_upgrade_the_controllers_pod_and_a_move_to_a_volume(
    rig, release, sink
):
    cluster, api = rig.cluster, rig.api
    exporters = [{"name": "assets", "type": "http", "http": {"endpoint": sink.url}}]
    # No agent runs as a pod, so that nothing but the store can have what this one has told.
    cluster.helm(
        *("install", "gpuyard", release.chart, "--set=policy.spec.nodeSelector.no=node"),
        f"--set=image.repository={last_release.REPOSITORY},image.tag={last_release.COMMIT}",
        f"--set-json=policy.spec.inventory.exporters={json.dumps(exporters)}",
    )

    def visit(name, plugin):
        """Let a node with a fault join and be deleted, and return its card's serial."""
        guest = NodeEnv(cluster, cluster.add_bare_node(name, CONTROL_PLANE_ADDRESS), "default", None)
        guest.host = SimulatedHost.create(guest.node.folder / "host", models.machine("l4", name))
        token = cluster.token(bound_to={"apiVersion": "v1", "kind": "Node", "name": name})
        guest.kubeconfig = cluster.write_kubeconfig(name, token)
        guest.start()
        guest.host.fault(SLOTS[0], "lost")
        serial = guest.host.machine.cards[0].nvml["serial"]
        until("its fault", lambda: "Lost" in plugin("history", serial))
        guest.stop_agents()
        api.delete(f"/api/v1/nodes/{name}")
        until("its end", lambda: "before it was deleted" in plugin("history", serial))
        return serial

    def wait_for_backup(*words):
        def message():
            found = conditions_by_type(api.get(POLICY)).get("HistoryPersistent", {}).get("message", "")
            if not all(word in found for word in words):
                raise OSError(found)
            return found

        until("the backup", message)

    def faults(serial):
        answer = json.loads(new("history", serial, "--output=json"))
        return [entry["fault"] for entry in answer["entries"] if "fault" in entry], answer["incomplete"]

    new = partial(kubectl_gpu, rig)
    serials = [visit("before", partial(old_plugin, rig, release))]

    # Nothing serves this class, so the backup's claim stays Pending.
    default = {"storageclass.kubernetes.io/is-default-class": "true"}
    storage_class = {"metadata": {"name": "slow", "annotations": default}, "provisioner": "example.com/none"}
    api.create(STORAGE_CLASSES, storage_class)
    image = "--set=image.repository=gpuyard,image.tag="
    cluster.helm("upgrade", "gpuyard", chart.CHART, image, "--reuse-values", "--wait")
    wait_for_backup("on the node node-0", "unbound immediate PersistentVolumeClaims")
    api.delete(f"{STORAGE_CLASSES}/slow")
    serials.append(visit("after", new))
    hours = json.loads(new("usage", "--since=1h", "--output=json"))

    (controller,) = running(rig, "controller")
    cluster.kubectl("delete", "pod", "--namespace=gpuyard", controller["metadata"]["name"])
    for serial in serials:
        until_equal(lambda serial=serial: until("an answer", lambda: faults(serial)), (["Lost"], []))
    assert json.loads(new("usage", "--since=1h", "--output=json"))["hours"] == hours["hours"]
    assert "Incomplete: The record begins at" in new("usage", "--since=1h")
    sink.status = 204
    until_equal(lambda: sorted(record["gpu"] for record in sink.records()), sorted(serials))

    add_volume(rig, "backup", storageClassName="slow")
    wait_for_backup("on the claim gpuyard-history-backup")
    until_equal(lambda: len(running(rig, "history-backup")), 1)
    on_node, on_volume = rig.node.kubelet_root / "gpuyard-history", rig.node.folder / "backup"
    assert [(folder / "store/history.db").exists() for folder in (on_node, on_volume)] == [False, True]


def mps_containers(rig):
    statuses = [
        status for pod in running(rig, "mps") for status in pod["status"].get("containerStatuses", ())
    ]
    return [status["containerID"] for status in statuses if "running" in status["state"]]


def test_an_upgrade_from_the_last_release_disturbs_no_pod_and_loses_nothing(rig, release, sink):
    cluster, api, cards = rig.cluster, rig.api, rig.host.machine.cards
    add_volume(rig, "released")
    old, new = partial(old_plugin, rig, release), partial(kubectl_gpu, rig)
    exporters = [{"name": "assets", "type": "http", "http": {"endpoint": sink.url}}]
    cluster.helm(
        *("install", "gpuyard", release.chart, rig.simulated, *WITH_INVENTORY),
        f"--set=image.repository={last_release.REPOSITORY},image.tag={last_release.COMMIT}",
        "--set=policy.spec.resourceRegistration=dp",
        f"--set-json=policy.spec.inventory.exporters={json.dumps(exporters)}",
    )
    first_agent = wait_ready(rig)
    inside = ("exec", "--namespace=gpuyard", first_agent["name"], "--", "python", "-c", LIST_MODULES)
    assert cluster.kubectl(*inside).split() == sorted(
        str(path.relative_to(release.python_path)) for path in release.python_path.rglob("*.py")
    )

    # The node's journal is lost after this pod and these exports, so only the volume knows of them.
    until("the device plugin", lambda: rig.allocatable().get(NVIDIA_GPU))
    rig.run_plain_pod("finished", {NVIDIA_GPU: 1})
    rig.delete_pod("finished")
    until("its end to be on record", lambda: [end for *_, end in timeline(old) if end != "open"])
    for path in rig.state_dir.glob("journal.db*"):
        path.unlink()
    api.delete(f"{pods('gpuyard')}/{first_agent['name']}")
    until("another agent", lambda: wait_ready(rig)["name"] != first_agent["name"])

    names = sorted(physical_gpus(rig))
    api.patch(f"{PHYSICAL_GPUS}/{names[0]}", {"metadata": {"labels": {"tier": "gold"}}})
    api.patch(f"{PHYSICAL_GPUS}/{names[2]}", {"metadata": {"labels": {"gpuyard.dev/exclude": "true"}}})
    rig.host.fault(SLOTS[3], "xid=79")
    old("cordon", cards[4].nvml["serial"], "--reason=RMA-882")
    until("two GPUs to be left", lambda: rig.allocatable().get(NVIDIA_GPU) == 2)
    rig.run_plain_pod("plain", {NVIDIA_GPU: 1})

    # The release's docs advise both of these patches.
    cluster.kubectl(
        "patch", "gpupolicy", "default", "--type=merge", '-p={"spec": {"resourceRegistration": "dra"}}'
    )
    old("upgrade", "pause")
    rig.create_pod("training", config=[opaque(mps())])
    rig.create_pod("transcoding", request(INTEL))
    for name in TENANTS:
        rig.wait_running(name)

    def recorded():
        found = timeline(old)
        wanted = [
            ("cordon", ""),
            ("fault", ""),
            *(("hold", f"default/{name}") for name in ("finished", "plain", "training")),
        ]
        if [entry[:2] for entry in found] != wanted:
            raise OSError(found)
        return found

    history = until("all of that to be on record", recorded)
    until("the fault in the status", lambda: physical_gpus(rig)[names[3]]["faults"])
    rig.wait_for_offer([*rig.allocated("training"), FLEX[5]])
    before = containers(rig), physical_gpus(rig), sorted(rig.devices()), rig.held()
    old_agent, old_mps = wait_ready(rig), until("the MPS pod's status", lambda: mps_containers(rig))

    upgrade = ("upgrade", "gpuyard", chart.CHART, "--set=image.repository=gpuyard,image.tag=")
    cluster.helm(*upgrade, "--reuse-values", "--dry-run=server")
    neighbour = "--set=policy.spec.disruption.maxUnavailable=2"
    notes = cluster.helm(*upgrade, "--reset-then-reuse-values", neighbour, "--wait")
    until("the new agent", lambda: wait_ready(rig)["name"] != old_agent["name"])
    agent = wait_ready(rig)
    until_equal(
        lambda: [pod["spec"]["containers"][0]["image"] for name in DAEMONS for pod in running(rig, name)],
        [product_image.IMAGE] * 2,
    )

    spec = api.get(POLICY)["spec"]
    assert (spec["resourceRegistration"], "policy.spec.resourceRegistration" in notes) == ("dra", True)
    assert (spec["disruption"]["paused"], spec["disruption"]["maxUnavailable"]) == (True, 2)
    for condition in ("CRDCurrent", "HistoryPersistent", "HistoryReady"):
        cluster.kubectl("wait", f"--for=condition={condition}", "gpupolicy/default", "--timeout=180s")
    assert (containers(rig), physical_gpus(rig), sorted(rig.devices()), rig.held()) == before
    assert "GPU-" in rig.shell("training", "nvidia-smi -L")

    # The policy does not allow MPS, yet the claim keeps its daemon, and a successor has no privilege.
    assert mps_containers(rig) == old_mps
    api.delete(pods("gpuyard"), labelSelector="app.kubernetes.io/name=gpuyard-mps")
    until("another MPS pod", lambda: mps_containers(rig) not in ([], old_mps))
    until("its daemon", lambda: rig.shell("training", "cat $CUDA_MPS_PIPE_DIRECTORY/control"))
    assert "hostPID" not in running(rig, "mps")[0]["spec"]
    assert until("the history", lambda: timeline(new)) == history

    sink.status = 204
    sources = {f"gpuyard/{pod['name']}" for pod in (first_agent, old_agent, agent)}
    wanted = {(source, card.nvml["serial"]) for source in sources for card in cards[:5]}
    until_equal(lambda: wanted - {(record["source"], record["gpu"]) for record in sink.records()}, set())

    # Every GPU is held, faulty, excluded or cordoned, until the new agent frees what the old one gave out.
    rig.create_pod("next")
    rig.wait_unschedulable("next")
    freed = rig.gpu_nodes("training")
    rig.delete_pod("training")
    rig.wait_running("next")
    assert rig.gpu_nodes("next") == freed

    def still_open():
        return [entry[:2] for entry in timeline(new) if entry[-1] == "open"]

    until_equal(
        still_open, [("cordon", ""), ("fault", ""), ("hold", "default/next"), ("hold", "default/plain")]
    )
    assert [line for line in complaints(rig, agent) if line["level"] != "WARNING"] == []
