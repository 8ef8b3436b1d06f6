"""Maintenance for a resource that only a later release can parse."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from gpuyard.api.gpupartitionlayout.crd import GpuGroup
from gpuyard.api.maintenance import MaintenanceStep
from gpuyard.controller.config import Installation
from gpuyard.controller.gpudriver.reconciler import GpuDriverReconciler
from gpuyard.controller.gpufirmwareupdate.reconciler import GpuFirmwareUpdateReconciler
from gpuyard.controller.gpurecoveryplan.reconciler import GpuRecoveryPlanReconciler
from gpuyard.controller.maintenance.rollout import FleetSnapshot, RolloutStrategy
from gpuyard.domain.partitions.layouts import GROUP_FIELDS, MIG, Layout
from gpuyard.domain.partitions.planner import PartsInUse, plan
from tests.controller.clusterpolicy.components.test_agent import spec
from tests.controller.gpudriver.test_daemonsets import Api
from tests.controller.maintenance.test_state_machine import World, run
from tests.domain.partitions.test_planner import EVERY, card
from tests.samples import SAMPLES

KINDS = {
    "gpudrivers": ("driver/it", "kernelModuleType", GpuDriverReconciler),
    "gpufirmwareupdates": (
        "firmware/it",
        "updateMethod",
        lambda *given: GpuFirmwareUpdateReconciler(*given, None),
    ),
    "gpurecoveryplans": (
        "recovery/it/event",
        "defaultResetType",
        lambda *given: GpuRecoveryPlanReconciler(*given, None, {}),
    ),
}


@pytest.mark.parametrize("plural", KINDS)
def test_its_nodes_stay_where_they_are_and_it_says_why(plural):
    owner, field, kind = KINDS[plural]
    world = World(1, 2, limit=2)
    done, halfway = world.names
    world.obstacle = lambda node, current: (
        "busy" if (node, current.step) == (halfway, MaintenanceStep.ACTING) else None
    )
    run(world, {owner: RolloutStrategy()}, 5)
    before = world.record(done)
    assert (list(before["done"]), list(world.active())) == ([owner], [halfway])

    item = json.loads((SAMPLES / f"resources/{plural}.json").read_text())
    item["metadata"] |= {
        "name": "it",
        "creationTimestamp": "",
        "generation": 1,
        "resourceVersion": "1",
        "uid": "",
    }
    item["spec"][field] = "hunter2"
    found, api = {"": item}, Api(None)
    work = kind(api, SimpleNamespace(drivers=found, firmware=found, recovery=found, driver_pods={}))
    view = FleetSnapshot(spec(), Installation("gpuyard", "image"), world.watched, {}, world.engine.states)
    world.obstacle = lambda *_: None

    async def one_pass():
        await world.engine.refresh(world.watched)
        await work.report(view, await world.engine.advance(await work.rollouts(view), world.watched, 2))

    asyncio.run(one_pass())
    current = world.active()[halfway]
    assert (current["step"], field in current["blocker"], world.record(done)) == (
        MaintenanceStep.ACTING,
        True,
        before,
    )
    status = json.dumps(api.patches[-1]["status"])
    assert (field in status, "hunter2" in status) == (True, False)


def test_a_layout_with_a_later_releases_field_repartitions_nothing():
    assert {field.alias for field in GpuGroup.model_fields.values()} == GROUP_FIELDS
    gpu = card(EVERY[:1])
    layout = Layout("it", 1, "", {}, [{"uuids": ["GPU-other"], "whole": True}])
    found = plan(gpu, layout.desired_for(gpu, 0, MIG), PartsInUse())
    assert (bool(found.change), "the field 'uuids'" in found.message) == (False, True)
