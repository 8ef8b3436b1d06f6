"""The places that evictions have in the budget, when the policy comes and goes."""

import asyncio
from types import SimpleNamespace

from gpuyard.controller.disruption.reconciler import DRAIN, UNHEALTHY, EvictionReconciler
from tests.controller.maintenance.test_runtime_rollout import Cluster


def test_a_deleted_policy_frees_the_budget_for_the_maintenance_that_its_deletion_needs():
    empty = SimpleNamespace(listen=lambda _: None, listings=1, size=0, values=list)
    indexes = dict.fromkeys(("cordons", "slots", "claims", "definitions", "nodes"), empty)
    observer = SimpleNamespace(**indexes, knows=bool, claimed_cards=())
    client = Cluster(0)
    client.timeout = 1
    warden = EvictionReconciler(client, observer, None, "gpuyard", lambda: None)

    async def scenario():
        for node, cause in (("sick", UNHEALTHY), ("drained", DRAIN), ("upgraded", "maintenance")):
            await warden.budget.reserve(node, cause, None)
        await warden._pass()  # A controller that has just started has not read the policy yet.
        assert len(warden.budget.disrupted) == 3
        warden.follow(None)
        await warden._pass()
        assert list(warden.budget.disrupted) == ["upgraded"]

    asyncio.run(scenario())
