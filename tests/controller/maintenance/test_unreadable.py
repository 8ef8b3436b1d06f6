"""Maintenance for a resource that only a later release can parse."""

import asyncio
import json

import pytest

from gpuyard.api.gpupartitionlayout.crd import GpuGroup
from gpuyard.api.maintenance import MAINTENANCE_ANNOTATION, MaintenanceStep
from gpuyard.controller.gpudriver.reconciler import GpuDriverReconciler
from gpuyard.controller.gpufirmwareupdate.reconciler import GpuFirmwareUpdateReconciler
from gpuyard.controller.gpurecoveryplan.reconciler import GpuRecoveryPlanReconciler
from gpuyard.domain.node_annotations import (
    ActiveMaintenance,
    MaintenanceOutcome,
    MaintenanceState,
    parse_maintenance_state,
    to_annotation,
)
from gpuyard.domain.partitions.layouts import GROUP_FIELDS, MIG, Layout
from gpuyard.domain.partitions.planner import PartsInUse, plan
from gpuyard.kube import kinds
from tests.controller.maintenance.fake_cluster import FakeContext, sample
from tests.domain.partitions.test_planner import PLACEMENTS, h100


@pytest.mark.parametrize(
    ("kind", "reconciler_class", "owner", "field"),
    [
        (kinds.GPU_DRIVER, GpuDriverReconciler, "driver/it", "kernelModuleType"),
        (kinds.GPU_FIRMWARE_UPDATE, GpuFirmwareUpdateReconciler, "firmware/it", "updateMethod"),
        (kinds.GPU_RECOVERY_PLAN, GpuRecoveryPlanReconciler, "recovery/it/event", "defaultResetType"),
    ],
)
class TestUnreadableResource:
    def reconciled(self, kind, reconciler_class, field, **states):
        context = FakeContext()
        context.api.add(kind, sample(kind.plural, **{field: "hunter2"}))
        for name, state in states.items():
            context.add_node(name)["metadata"]["annotations"] = {MAINTENANCE_ANNOTATION: to_annotation(state)}
        reconciler = reconciler_class(context)

        async def reconcile():
            await reconciler.reconcile()
            await reconciler.maintenance.reconcile()

        asyncio.run(reconcile())
        return context

    def test_its_nodes_stay_where_they_are(self, kind, reconciler_class, owner, field):
        done = MaintenanceState(done={owner: MaintenanceOutcome(revision="1")})
        halfway = MaintenanceState(
            current=ActiveMaintenance(
                owner=owner, revision="1", vendor="nvidia", step=MaintenanceStep.ACTING, started=0, since=0
            )
        )
        context = self.reconciled(kind, reconciler_class, field, done=done, halfway=halfway)
        after = {
            node.name: parse_maintenance_state(node.annotations[MAINTENANCE_ANNOTATION])
            for node in context.cache.nodes.values()
        }
        assert after["done"] == done
        assert after["halfway"].current.step is MaintenanceStep.ACTING
        assert field in after["halfway"].current.blocker

    def test_its_status_names_the_field_but_not_the_value(self, kind, reconciler_class, owner, field):
        (item,) = self.reconciled(kind, reconciler_class, field).api.of_kind(kind)
        assert field in json.dumps(item["status"])
        assert "hunter2" not in json.dumps(item["status"])


def test_a_layout_with_a_later_releases_field_repartitions_nothing():
    assert {field.alias for field in GpuGroup.model_fields.values()} == GROUP_FIELDS
    gpu = h100(PLACEMENTS[:1])
    layout = Layout("it", 1, "", {}, [{"uuids": ["GPU-other"], "whole": True}])
    found = plan(gpu, layout.desired_for(gpu, 0, MIG), PartsInUse())
    assert not found.change
    assert "the field 'uuids'" in found.message
