"""The reservations that evictions have in the disruption budget, when the policy comes and goes."""

import asyncio

import pytest

from gpuyard.controller.disruption.budget import Cause, shared_budget
from gpuyard.controller.disruption.reconciler import EvictionReconciler
from gpuyard.controller.gpucordon.reconciler import GpuCordonReconciler
from tests.controller.maintenance.fake_cluster import FakeContext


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
