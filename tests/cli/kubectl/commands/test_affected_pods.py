"""What `explain`, `status`, `node`, `top` and `drain --dry-run` say of the pods on a troubled GPU."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from e2e.sandbox.names import GPU, NVIDIA, NVIDIA_GPU, SLOTS
from gpuyard.api.errors import GpuyardError
from gpuyard.api.nvsentinel import DEVICES_ANNOTATION
from gpuyard.api.pod_events import ADVICE
from gpuyard.cli.kubectl.commands import node, status, top
from gpuyard.cli.kubectl.commands.explain.explainer import Explainer
from gpuyard.cli.kubectl.shared import drain_forecast, gpu_pods
from gpuyard.cli.kubectl.shared.output import CommandResult
from gpuyard.cli.kubectl.shared.physicalgpus import PhysicalGpuRow, list_gpus
from gpuyard.cli.kubectl.shared.render import text_lines
from gpuyard.kube.errors import ApiError

INSTANCES = [f"{GPU[0]}-mig-1g10gb-19-{start}-{start}" for start in range(2)]
SINCE = "2026-01-01T00:00:00Z"
FAULT = {
    "id": "1",
    "kind": "Xid",
    "message": "Xid 79",
    "since": SINCE,
    "action": "Reboot",
    "evidence": "NVRM",
}
WARNING = {"id": "2", "kind": "PowerBrake", "message": "it is braked", "since": SINCE, "action": "Inspect"}
CRASHED = {"containerStatuses": [{"name": "main", "state": {"terminated": {"exitCode": 1}}}]}


class Cluster:
    """Stands in for both the API client and the session. It has one GPU, which is in use."""

    def __init__(self, *, faults=(), warnings=(), cordoned=False):
        conditions = [{"type": "InUse", "status": "True"}]
        conditions += [{"type": "Cordoned", "status": "True", "message": "for tenant b"}] * cordoned
        self.phase = "Failed" if faults else "Ready"
        gpu_status = {
            "phase": self.phase,
            "pciInfo": {"address": SLOTS[0]},
            "capabilities": {"vendor": "nvidia"},
            "currentState": {"gpuUUID": "GPU-0"},
            "nodeInfo": {"nodeName": "node"},
            "conditions": conditions,
            "faults": list(faults),
            "warnings": list(warnings),
        }
        self.objects = {"physicalgpus": [{"metadata": {"name": "gpu"}, "status": gpu_status}]}
        self.forbidden = ()
        self.holds = []
        self.controller_error = None

    def add(self, resource, name, metadata=(), **fields):
        item = {"metadata": {"namespace": "a", "name": name, "uid": name, **dict(metadata)}, **fields}
        self.objects.setdefault(resource, []).append(item)
        return item

    def add_pod(self, name, device=GPU[0], *, owned=True, tolerations=(), **pod_status):
        metadata = {"ownerReferences": [{"kind": "Job", "controller": True}] * owned}
        spec = {"nodeName": "node"}
        resource = NVIDIA_GPU if device.startswith("GPU-") else NVIDIA
        if resource == NVIDIA:
            result = {"driver": NVIDIA, "pool": "node", "device": device, "tolerations": tolerations}
            self.add("resourceclaims", name, status={"allocation": {"devices": {"results": [result]}}})
            spec["resourceClaims"] = [{"resourceClaimName": name}]
        else:
            metadata["annotations"] = {DEVICES_ANNOTATION: json.dumps({"devices": {resource: [device]}})}
        self.holds.append({"slot": SLOTS[0], "pod": f"a/{name}", "resource": resource, "device": device})
        return self.add("pods", name, metadata, spec=spec, status={"phase": "Running", **pod_status})

    def add_event(self, pod, reason, host="node"):
        message = f"GPU {SLOTS[0]} of node had trouble. {ADVICE[reason]}"
        fields = {"reason": reason, "message": message, "source": {"host": host}, "lastTimestamp": SINCE}
        self.add("events", reason, involvedObject={"uid": pod["metadata"]["uid"]}, **fields)

    async def list_or_none(self, path, query=None):
        resource = path.rpartition("/")[2]
        if resource in self.forbidden:
            raise ApiError(403, "it is forbidden")
        return self.objects.get(resource, [])

    async def get_or_none(self, path):
        collection, _, name = path.rpartition("/")
        items = await self.list_or_none(collection)
        return next((item for item in items if item["metadata"]["name"] == name), None)

    async def client(self):
        return self

    async def query_controller(self, path, node):
        if self.controller_error:
            raise self.controller_error
        return {"holds": self.holds}

    def explain(self, pod):
        return asyncio.run(Explainer(self).explain(pod))

    def status(self, *, has_warning=False):
        row = PhysicalGpuRow(
            *("gpu", "node", SLOTS[0], "nvidia", "", "", "", self.phase, "", "Xid 79"),
            cordoned=False,
            in_use=True,
            has_warning=has_warning,
        )
        (entry,), notes = asyncio.run(status._gpu_exceptions(self, [row], {"gpu": self.phase.lower()}, {}))
        return entry, notes


def text(*parts):
    return "\n".join(text_lines(CommandResult({}, parts), wide=False))


@pytest.mark.parametrize("device", [GPU[0], "GPU-0"])
def test_explain_finds_a_present_fault_without_an_event(device):
    cluster = Cluster(faults=[FAULT])
    found = cluster.explain(cluster.add_pod("one", device))
    assert (found.cause, "Xid 79" in found.message) == ("GPUFault", True)
    assert "drain it, then reboot" in found.advice


def test_explain_leaves_out_the_fault_of_another_instance():
    cluster = Cluster(faults=[FAULT | {"device": INSTANCES[0]}])
    assert cluster.explain(cluster.add_pod("one", INSTANCES[0])).cause == "GPUFault"
    assert cluster.explain(cluster.add_pod("two", INSTANCES[1])).message == "The pod is Running on node."


@pytest.mark.parametrize("reason", ADVICE)
@pytest.mark.parametrize("pod_status", [{}, {"phase": "Failed", **CRASHED}])
def test_a_tenants_own_events_are_enough(reason, pod_status):
    cluster = Cluster()
    cluster.forbidden = ("physicalgpus", "resourceclaims")
    pod = cluster.add_pod("one", **pod_status)
    cluster.add_event(pod, reason)
    found = cluster.explain(pod)
    assert (found.cause, found.advice) == (reason, ADVICE[reason])
    assert "had trouble" in found.message
    assert ("exited with 1" in found.message) is bool(pod_status)


def test_explain_believes_no_other_node_and_no_odd_annotation():
    cluster = Cluster(faults=[FAULT])
    pod = cluster.add_pod("one", "GPU-0")
    pod["metadata"]["annotations"][DEVICES_ANNOTATION] = '{"devices": [1]}'
    cluster.add_event(pod, "GPUFault", host="other")
    assert cluster.explain(pod).cause == "None"


def test_explain_says_that_a_fault_has_ended():
    cluster = Cluster()
    pod = cluster.add_pod("one")
    cluster.add_event(pod, "GPUFault")
    found = cluster.explain(pod)
    assert (found.cause, "has ended" in found.message) == ("GPUTransientError", True)


def test_a_warning_or_a_cordon_is_mentioned_but_explains_no_crash():
    cluster = Cluster(warnings=[WARNING], cordoned=True)
    running = cluster.explain(cluster.add_pod("one"))
    crashed = cluster.explain(cluster.add_pod("two", **CRASHED))
    assert (running.cause, crashed.cause) == ("GPUCordoned", "NotTheGPUs")
    for found in (running, crashed):
        assert "is cordoned" in found.message
        assert "it is braked" in found.message
        assert "tenant b" not in found.message


def test_status_names_only_the_pods_of_the_faulty_instance():
    cluster = Cluster(faults=[FAULT | {"device": INSTANCES[1]}])
    cluster.add_pod("one", INSTANCES[0])
    cluster.add_pod("two", INSTANCES[1])
    entry, _ = cluster.status()
    assert entry["pods"] == ["a/two"]
    last_line = text(*status._tables([entry])).splitlines()[-1]
    assert all(words in last_line for words in ("a/two", "drain it, then reboot", "NVRM"))


def test_status_lists_a_warning_even_without_the_controller():
    cluster = Cluster(warnings=[WARNING])
    cluster.controller_error = GpuyardError("it is down")
    entry, notes = cluster.status(has_warning=True)
    assert (entry["state"], entry["why"], entry["pods"]) == ("warning", "it is braked", None)
    assert entry["action"] == "check the power supply and the cooling"
    assert notes == ["The pods that use these GPUs cannot be named: it is down"]


def test_a_gpu_that_remediation_has_cordoned_is_left_to_it():
    cluster = Cluster(faults=[FAULT], cordoned=True)
    cluster.objects["physicalgpus"][0]["status"]["conditions"][-1]["message"] = (
        "remediation-0123456789: repair"
    )
    assert cluster.status()[0]["action"] == "see `kubectl gpu remediation list`"


def test_a_fleet_wide_outage_asks_about_only_some_nodes():
    nodes = [f"node-{number}" for number in range(5000)]
    allocations, (note,) = asyncio.run(gpu_pods.query_allocations(Cluster(), nodes))
    assert len(allocations) == gpu_pods.MAX_NODES
    assert "4,960 more nodes" in note


def test_node_shows_warnings_evidence_and_origins():
    (physical,) = asyncio.run(list_gpus(Cluster(faults=[FAULT | {"origin": "old/slot"}], warnings=[WARNING])))
    assert node._detail_lines([node._describe_slot(physical, [])]) == [
        f"{SLOTS[0]}  Xid 79 (it began in old/slot)",
        f"{SLOTS[0]}    evidence: NVRM",
        f"{SLOTS[0]}  warning: it is braked",
    ]


def test_top_has_columns_for_health_only_when_they_are_needed():
    readings = dict.fromkeys(("busy", "memoryUsedBytes", "memoryBytes", "celsius", "watts"))
    healthy = readings | {"node": "node", "slot": SLOTS[0], "pods": ["a/one", "a/two"]}
    faulty = healthy | {"faults": ["Xid"], "affectedPods": ["a/two"]}
    assert text(top.readings_table([healthy])).splitlines()[0].endswith("PODS")
    assert text(top.readings_table([faulty])).split()[-2:] == ["Xid", "a/two"]


def test_a_dry_run_says_what_becomes_of_each_pod():
    cluster = Cluster()
    cluster.add_pod("bare", owned=False)
    cluster.add_pod("done", phase="Succeeded")
    cluster.add_pod("first", "GPU-0")
    cluster.add_pod("second")
    cluster.add_pod("tolerant", tolerations=[{"key": "gpuyard.dev/cordoned"}])
    cluster.add_pod("validation")["metadata"]["labels"] = {"gpuyard.dev/part": "validation"}
    cluster.add("poddisruptionbudgets", "keep", spec={"selector": {}}, status={"disruptionsAllowed": 1})
    gpus = [SimpleNamespace(node="node", gpu=SimpleNamespace(address=SLOTS[0]))]
    entries = asyncio.run(drain_forecast.forecast(cluster, gpus, force=False, delete_empty_dir=False))
    assert [(entry["pod"], entry["outcome"], entry["why"]) for entry in entries] == [
        ("a/bare", "blocks", "no controller would replace it, and force is off"),
        ("a/first", "evicted", None),
        ("a/second", "blocks", "the disruption budget keep allows no further eviction now"),
        ("a/tolerant", "spared", "its claim tolerates the cordon"),
        ("a/validation", "blocks", "it is a validation pod, which is waited for"),
    ]
