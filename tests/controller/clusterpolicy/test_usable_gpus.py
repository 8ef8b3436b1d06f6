"""When the policy is `Ready`, given what is on the bus and what is advertised."""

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
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.pci import PciDevice
from tests.controller.clusterpolicy.builders import snapshot

NODE = NodeView("node", {}, True, Decimal(1), Decimal(1), {})


def physical_gpu(phase="Ready", failing=None, why="", **fields):
    conditions = [{"type": failing, "status": "False", "reason": why, "message": why}] if failing else []
    item = {"status": {"phase": phase, "conditions": conditions}}
    blank = PhysicalGpuView.from_object({"metadata": {"name": "slot", "generation": 1}})
    return replace(blank, node="node", gpu=Gpu("nvidia", PciDevice(SLOTS[0], 0x10DE), **fields), item=item)


def advertised(driver=NVIDIA, integrated=False):
    device = {"name": "gpu", "attributes": {"gpuyard.dev/integrated": {"bool": integrated}}}
    spec = {"driver": driver, "nodeName": "node", "pool": {"name": "node"}, "devices": [device]}
    return [SliceView.from_object({"metadata": {}, "spec": spec})]


def ready(gpus, mode="dra", node=NODE, earlier=None, **fields):
    spec = PolicySpec.model_validate({"resourceRegistration": mode})
    seen = Snapshot(
        spec, Installation("gpuyard", "image"), {}, nodes={"node": node}, physical_gpus=gpus, **fields
    )
    return status.readiness(seen, {}, set(), earlier)


NO_DRIVER, IGPU = physical_gpu("Pending", "DriverReady", "no driver"), physical_gpu(integrated=True)


@pytest.mark.parametrize(
    ("gpus", "fields"),
    [
        ([], {}),
        ([NO_DRIVER], {"mode": "none"}),
        ([physical_gpu("Ready", "Selected", "ObservedOnly")], {}),
        ([replace(NO_DRIVER, node="deleted")], {}),
        ([physical_gpu("Ready", "Selected", "FilteredOut", integrated=True)], {}),
        ([NO_DRIVER, physical_gpu()], {"slices": advertised()}),
        ([NO_DRIVER, physical_gpu()], {"mode": "dp", "node": replace(NODE, plugin_gpus={NVIDIA_GPU: 1})}),
        ([IGPU], {"slices": advertised(INTEL, integrated=True)}),
        ([physical_gpu("Passthrough", passthrough=True)], {"mode": "dp"}),
    ],
)
def test_one_usable_gpu_or_none_to_hand_out_is_ready(gpus, fields):
    assert ready(gpus, **fields).status == "True"


@pytest.mark.parametrize(
    ("gpus", "fields", "why"),
    [
        ([NO_DRIVER], {}, "no driver"),
        ([physical_gpu("Failed", "HardwareHealthy", "Xid 79")], {}, "Xid 79"),
        ([NO_DRIVER, IGPU], {"slices": advertised(INTEL, integrated=True)}, "no driver"),
        ([NO_DRIVER, IGPU], {"mode": "dp", "node": replace(NODE, plugin_gpus={I915: 1})}, "no driver"),
        ([physical_gpu("Ready", "Selected", "not allowed")], {}, "not allowed"),
        (
            [physical_gpu()],
            {"slices": advertised(), "notices": {"CDIDisabled": {"node": "CDI is off"}}},
            "CDI is off",
        ),
        (
            [physical_gpu()],
            {
                "slices": advertised(),
                "node": replace(NODE, ready=False),
                "agents": [AgentPod("node", False, False, None)],
            },
            "the node is not ready",
        ),
    ],
)
def test_gpus_that_no_pod_can_use_make_the_policy_not_ready_with_the_cause(gpus, fields, why):
    result = ready(gpus, **fields)
    assert result.status == "False"
    assert result.reason == "NoUsableGPUs"
    assert result.message.endswith(f"1 on node: {why}")


@pytest.mark.parametrize(
    ("not_true", "note"),
    [
        ([], ""),
        (["KueueReady"], "; the condition KueueReady is not true, and its own message says why"),
        (["A", "B"], "; the conditions A, B are not true, and their own messages say why"),
    ],
)
def test_a_ready_policy_mentions_the_other_conditions_that_are_not_true(not_true, note):
    results = dict.fromkeys(not_true, ConditionResult("False", "Failed", "it failed"))
    seen = snapshot(nodes={"node": NODE}, slices=advertised())
    assert status.readiness(seen, results, set()).message == f"the nodes advertise 1 GPU{note}"


def test_only_a_cause_that_will_not_pass_by_itself_is_an_error():
    starting = physical_gpu("Initializing", "DriverReady", "starting")
    assert ready([starting]).is_error is False
    assert ready([NO_DRIVER]).is_error is True


def test_a_restarted_controller_is_not_ready_before_it_has_seen_the_gpus():
    before = ready([NO_DRIVER])
    assert ready(None, earlier=before) == before
