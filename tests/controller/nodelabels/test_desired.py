"""What `nvidia.com/mig.config.state` says while a GPU does not yet have the layout that its node asks for."""

from dataclasses import replace

import pytest

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.maintenance import MAINTENANCE_ANNOTATION
from gpuyard.api.modes import Mode
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView
from gpuyard.controller.cache.views import NodeView
from gpuyard.controller.maintenance import mig_reset
from gpuyard.controller.maintenance.snapshot import FleetSnapshot
from gpuyard.controller.nodelabels import desired
from gpuyard.domain.agent_config import AgentConfig
from gpuyard.domain.gpu import MachineInfo
from gpuyard.domain.node_annotations import MaintenanceOutcome, MaintenanceState, to_annotation
from gpuyard.kube.consumers import GpuConsumer
from gpuyard.kubeletplugin.physicalgpu.desired import desired_physical_gpus
from gpuyard.kubeletplugin.state import NodeState
from gpuyard.vendors import registry

LABELS = {"nvidia.com/mig.config": "all-3g.20gb"}
DEFAULT = {}
ALLOWED = {"nvidia": {"resetForMigMode": True}}
EXPORTER = {"resourceMonitoring": True, "dcgmExporter": {"image": "vendor.test/dcgm-exporter:1"}}


@pytest.fixture
def a100(simulate, scanner):
    return scanner("nvidia", simulate("a100")).scan()[0]


def views_of(gpu, *, changing, **fields):
    gpu = replace(gpu, partitioning=replace(gpu.partitioning, changing=changing))
    state = NodeState(AgentConfig(["nvidia"]), Mode.DRA, {"nvidia": [gpu]}, labels=LABELS, **fields)
    ((name, written),) = desired_physical_gpus(
        "node", MachineInfo(), state, registry.vendor_profiles(), {}
    ).items()
    metadata = written.metadata | {"name": name, "generation": 1}
    return [PhysicalGpuView.from_object({"metadata": metadata, "status": written.status})]


@pytest.fixture
def stuck(a100):
    """A GPU whose change of MIG mode waits for a reset, which its agent could not do."""
    return views_of(a100, changing=True, reset_failures={a100.address: "In use"})


def spec_of(policy):
    return PolicySpec.model_validate({"resourceRegistration": "dra"} | policy)


def state_label(views, policy, annotations=None):
    node = NodeView.from_object(
        {"metadata": {"name": "node", "labels": LABELS, "annotations": annotations or {}}}
    )
    return desired.label_changes(node, views, spec_of(policy))["nvidia.com/mig.config.state"]


def rollouts(views, policy):
    return mig_reset.reset_rollouts(FleetSnapshot(spec_of(policy), None, {}, {"node": views}, {}), None)


@pytest.mark.parametrize("changing", [False, True])
def test_it_is_pending_while_the_agent_works(a100, changing):
    assert state_label(views_of(a100, changing=changing), DEFAULT) == "pending"


def test_it_is_failed_when_the_driver_refuses_the_partitions(a100):
    assert (
        state_label(views_of(a100, changing=False, partition_failures={a100.address: "In use"}), DEFAULT)
        == "failed"
    )


def test_it_is_failed_after_a_failed_reset_that_no_maintenance_will_repeat(stuck):
    assert rollouts(stuck, DEFAULT) == []
    assert state_label(stuck, DEFAULT) == "failed"


@pytest.mark.parametrize("policy", [ALLOWED, EXPORTER])
def test_no_maintenance_starts_while_the_agent_still_tries(a100, policy):
    assert rollouts(views_of(a100, changing=True), policy) == []


@pytest.mark.parametrize(("policy", "evicts"), [(ALLOWED, True), (EXPORTER, False)])
def test_it_is_pending_while_a_maintenance_will_repeat_the_reset(a100, stuck, policy, evicts):
    (rollout,) = rollouts(stuck, policy)
    assert rollout.tasks["node"].slots == [a100.address]
    assert rollout.strategy.gpu_drain.evicts == evicts
    assert state_label(stuck, policy) == "pending"


@pytest.mark.parametrize("policy", [ALLOWED, EXPORTER])
def test_it_is_failed_once_the_maintenance_for_this_layout_has_failed(stuck, policy):
    (rollout,) = rollouts(stuck, policy)
    for revision, wanted in ((rollout.revision, "failed"), ("of-another-layout", "pending")):
        done = {rollout.owner: MaintenanceOutcome(revision=revision, failure="the Job failed")}
        annotations = {MAINTENANCE_ANNOTATION: to_annotation(MaintenanceState(done=done))}
        assert state_label(stuck, policy, annotations) == wanted


@pytest.mark.parametrize("force", [False, True])
def test_a_reset_evicts_a_bare_pod_only_if_the_policy_allows_it(stuck, force):
    (rollout,) = rollouts(stuck, ALLOWED | {"disruption": {"podDeletion": {"force": force}}})
    notebook = GpuConsumer("default/notebook", pod={"metadata": {}, "spec": {}})
    refusal = "no controller would replace it, and disruption.podDeletion.force is off"
    assert rollout.strategy.gpu_drain.refusal(notebook) == (None if force else refusal)
