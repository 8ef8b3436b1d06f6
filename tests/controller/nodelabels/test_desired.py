"""What `nvidia.com/mig.config.state` says while a card has not got its shape."""

from dataclasses import replace

import pytest

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.maintenance import MAINTENANCE_ANNOTATION
from gpuyard.api.modes import Mode
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView
from gpuyard.controller.cache.views import NodeView
from gpuyard.controller.disruption.gpu_pods import GpuConsumer
from gpuyard.controller.maintenance import mig_reset
from gpuyard.controller.maintenance.rollout import FleetSnapshot
from gpuyard.controller.nodelabels import desired
from gpuyard.domain import node_annotations
from gpuyard.domain.agent_config import AgentConfig
from gpuyard.domain.gpu import MachineInfo
from gpuyard.kubeletplugin.physicalgpu import desired as physical
from gpuyard.kubeletplugin.state import NodeState
from gpuyard.vendors import registry

LABELS = {"nvidia.com/mig.config": "all-3g.20gb"}
DEFAULT = {}
ALLOWED = {"nvidia": {"resetForMigMode": True}}
EXPORTER = {"resourceMonitoring": True, "dcgmExporter": {"image": "vendor.test/dcgm-exporter:1"}}


@pytest.fixture
def a100(simulate, scanner):
    return scanner("nvidia", simulate("a100")).scan()[0]


def slots_of(gpu, *, changing, **fields):
    gpu = replace(gpu, partitioning=replace(gpu.partitioning, changing=changing))
    state = NodeState(AgentConfig(["nvidia"]), Mode.DRA, {"nvidia": [gpu]}, labels=LABELS, **fields)
    ((name, part),) = physical.desired_physical_gpus(
        "node", MachineInfo(), state, registry.vendor_profiles(), {}
    ).items()
    return [
        PhysicalGpuView.from_object(
            {"metadata": part.metadata | {"name": name, "generation": 1}, "status": part.status}
        )
    ]


def spec_of(policy):
    return PolicySpec.model_validate({"resourceRegistration": "dra"} | policy)


def answer(slots, policy, annotations=None):
    node = NodeView.from_object(
        {"metadata": {"name": "node", "labels": LABELS, "annotations": annotations or {}}}
    )
    return desired.label_changes(node, slots, spec_of(policy))["nvidia.com/mig.config.state"]


def test_it_is_pending_while_the_agent_works_and_failed_when_the_driver_refuses(a100):
    assert answer(slots_of(a100, changing=False), DEFAULT) == "pending"
    assert answer(slots_of(a100, changing=True), DEFAULT) == "pending"
    assert answer(slots_of(a100, changing=False, shaping={a100.address: "In use"}), DEFAULT) == "failed"
    assert answer(slots_of(a100, changing=True, reset_failures={a100.address: "In use"}), DEFAULT) == "failed"


@pytest.mark.parametrize(("policy", "evicts"), [(ALLOWED, True), (EXPORTER, False)])
def test_after_a_failed_reset_it_is_pending_until_the_maintenance_has_failed_too(a100, policy, evicts):
    def rollouts(slots, policy):
        return mig_reset.rollouts(FleetSnapshot(spec_of(policy), None, {}, {"node": slots}, {}), None)

    stuck = slots_of(a100, changing=True, reset_failures={a100.address: "In use"})
    assert (rollouts(stuck, DEFAULT), rollouts(slots_of(a100, changing=True), policy)) == ([], [])
    (rollout,) = rollouts(stuck, policy)
    assert (rollout.tasks["node"].slots, rollout.strategy.gpu_drain.evicts) == ([a100.address], evicts)
    assert answer(stuck, policy) == "pending"

    for revision, wanted in ((rollout.revision, "failed"), ("of-another-layout", "pending")):
        done = {
            rollout.owner: node_annotations.MaintenanceOutcome(revision=revision, failure="the Job failed")
        }
        assert (
            answer(
                stuck,
                policy,
                {
                    MAINTENANCE_ANNOTATION: node_annotations.to_annotation(
                        node_annotations.MaintenanceState(done=done)
                    )
                },
            )
            == wanted
        )


@pytest.mark.parametrize("force", [False, True])
def test_a_reset_evicts_a_bare_pod_only_if_the_policy_allows_it(a100, force):
    stuck = slots_of(a100, changing=True, reset_failures={a100.address: "In use"})
    policy = spec_of(ALLOWED | {"disruption": {"podDeletion": {"force": force}}})
    (rollout,) = mig_reset.rollouts(FleetSnapshot(policy, None, {}, {"node": stuck}, {}), None)
    notebook = GpuConsumer("default/notebook", frozenset(), {"metadata": {}, "spec": {}})
    refusal = "no controller would replace it, and disruption.podDeletion.force is off"
    assert rollout.strategy.gpu_drain.permission.refusal(notebook) == (None if force else refusal)
