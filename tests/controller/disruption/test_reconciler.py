"""The reservations that evictions have in the disruption budget, when the policy comes and goes."""

import asyncio

import pytest

from gpuyard.controller.disruption.budget import Cause, shared_budget
from gpuyard.controller.disruption.reconciler import EvictionReconciler
from gpuyard.controller.gpucordon.reconciler import GpuCordonReconciler
from gpuyard.kube.kinds import GPU_CORDON
from tests.controller.gpuremediation.fleet import Fleet
from tests.controller.maintenance.fake_cluster import OWNED, FakeContext, pod


def disrupted_after_reconcile(**policy_state):
    context = FakeContext(health={"evictPods": True})
    vars(context.cache.policy).update(policy_state)
    budget = context.get(shared_budget)

    async def reconcile():
        for node, cause in (
            ("sick", Cause.UNHEALTHY),
            ("drained", Cause.DRAIN),
            ("upgraded", Cause.MAINTENANCE),
        ):
            await budget.reserve(node, cause, None)
        for reconciler in (GpuCordonReconciler(context), EvictionReconciler(context)):
            await reconciler._step()

    asyncio.run(reconcile())
    return list(budget.disrupted)


def test_a_controller_that_has_not_read_the_policy_yet_frees_nothing():
    assert disrupted_after_reconcile(spec=None, has_synced=False) == ["sick", "drained", "upgraded"]


@pytest.mark.parametrize("policy_state", [{"spec": None}, {"terminating": True}])
def test_a_deleted_policy_frees_the_budget_for_the_maintenance_that_its_deletion_needs(policy_state):
    assert disrupted_after_reconcile(**policy_state) == ["upgraded"]


def test_a_healed_node_stays_in_the_budget_for_the_cooldown():
    assert disrupted_after_reconcile() == ["sick", "upgraded"]


@pytest.mark.parametrize(
    ("owners", "in_use", "evicted", "disrupted"),
    [
        ([], True, [], []),
        ([{"kind": "GPURemediation", "name": "a"}], True, ["training"], ["node-0"]),
        ([{"kind": "GPURemediation", "name": "a"}], False, [], []),
    ],
)
def test_a_remediations_hold_stops_no_eviction_and_frees_the_budget_once_the_gpu_is_empty(
    owners, in_use, evicted, disrupted
):
    context = FakeContext(health={"evictPods": True}, disruption={"cooldownSeconds": 0})
    card = Fleet().card
    card.fail()
    card.in_use = in_use
    context.gpus = [card.view()]
    context.add_gpu_pods(pod("training", **OWNED))
    metadata = {"name": "hold", "creationTimestamp": "1", "ownerReferences": owners}
    context.api.add(GPU_CORDON, {"metadata": metadata, "spec": {"uuid": card.gpu.uuid, "reason": "any"}})
    budget = context.get(shared_budget)

    async def reconcile():
        await budget.reserve("node-0", Cause.UNHEALTHY, None)
        await EvictionReconciler(context).reconcile()

    asyncio.run(reconcile())
    assert (sorted(set(context.api.evicted)), list(budget.disrupted)) == (evicted, disrupted)
