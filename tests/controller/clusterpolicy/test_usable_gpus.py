"""When the policy is `Ready`, given what is on the bus and what is on offer."""

from dataclasses import replace
from decimal import Decimal

import pytest

from e2e.sandbox.names import I915, INTEL, NVIDIA, NVIDIA_GPU, SLOTS
from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView
from gpuyard.controller.cache.views import AgentPod, NodeView, SliceView
from gpuyard.controller.clusterpolicy import status
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.controller.config import Installation
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.pci import PciDevice

NODE = NodeView("node", {}, True, Decimal(1), Decimal(1), {})


def slot(phase="Ready", failing=None, why="", **fields):
    conditions = [{"type": failing, "status": "False", "reason": why, "message": why}] if failing else []
    item = {"status": {"phase": phase, "conditions": conditions}}
    blank = PhysicalGpuView.from_object({"metadata": {"name": "slot", "generation": 1}})
    return replace(blank, node="node", gpu=Gpu("nvidia", PciDevice(SLOTS[0], 0x10DE), **fields), item=item)


def offered(driver=NVIDIA, integrated=False):
    device = {"name": "gpu", "attributes": {"gpuyard.dev/integrated": {"bool": integrated}}}
    spec = {"driver": driver, "nodeName": "node", "pool": {"name": "node"}, "devices": [device]}
    return [SliceView.from_object({"metadata": {}, "spec": spec})]


def ready(slots, mode="dra", node=NODE, earlier=None, **fields):
    spec = PolicySpec.model_validate({"resourceRegistration": mode})
    snapshot = Snapshot(
        spec, Installation("gpuyard", "image"), {}, nodes={"node": node}, physical_gpus=slots, **fields
    )
    return status.readiness(snapshot, {}, set(), earlier)


NO_DRIVER, IGPU = slot("Pending", "DriverReady", "no driver"), slot(integrated=True)


@pytest.mark.parametrize(
    ("slots", "fields"),
    [
        ([], {}),
        ([NO_DRIVER], {"mode": "none"}),
        ([slot("Ready", "Selected", "ObservedOnly")], {}),
        ([replace(NO_DRIVER, node="deleted")], {}),
        ([slot("Ready", "Selected", "FilteredOut", integrated=True)], {}),
        ([NO_DRIVER, slot()], {"slices": offered()}),
        ([NO_DRIVER, slot()], {"mode": "dp", "node": replace(NODE, plugin_gpus={NVIDIA_GPU: 1})}),
        ([IGPU], {"slices": offered(INTEL, integrated=True)}),
        ([slot("Passthrough", passthrough=True)], {"mode": "dp"}),
    ],
)
def test_one_usable_gpu_or_none_to_hand_out_is_ready(slots, fields):
    assert ready(slots, **fields).status == "True"


@pytest.mark.parametrize(
    ("slots", "fields", "why"),
    [
        ([NO_DRIVER], {}, "no driver"),
        ([slot("Failed", "HardwareHealthy", "Xid 79")], {}, "Xid 79"),
        ([NO_DRIVER, IGPU], {"slices": offered(INTEL, integrated=True)}, "no driver"),
        ([NO_DRIVER, IGPU], {"mode": "dp", "node": replace(NODE, plugin_gpus={I915: 1})}, "no driver"),
        ([slot("Ready", "Selected", "not allowed")], {}, "not allowed"),
        ([slot()], {"slices": offered(), "notices": {"CDIDisabled": {"node": "CDI is off"}}}, "CDI is off"),
        (
            [slot()],
            {
                "slices": offered(),
                "node": replace(NODE, ready=False),
                "agents": [AgentPod("node", False, False, None)],
            },
            "the node is not ready",
        ),
    ],
)
def test_gpus_that_no_pod_can_use_are_not_ready_and_the_cause_is_named(slots, fields, why):
    verdict = ready(slots, **fields)
    assert (verdict.status, verdict.reason) == ("False", "NoUsableGPUs")
    assert verdict.message.endswith(f"1 on node: {why}")


def test_only_a_cause_that_will_not_pass_by_itself_is_an_error():
    starting = slot("Initializing", "DriverReady", "starting")
    assert (ready([starting]).is_error, ready([NO_DRIVER]).is_error) == (False, True)


def test_a_restarted_controller_is_not_ready_before_it_has_seen_the_gpus():
    before = ready([NO_DRIVER])
    assert ready(None, earlier=before) == before
