"""Which of a workload's resources and labels survive a move from a device plugin to DRA."""

from dataclasses import replace

import pytest

from gpuyard.domain.migration import MigrationPlanner

PLANNER = MigrationPlanner(
    plugin_resources={"nvidia.com/gpu", "gpu.intel.com/i915"},
    class_by_resource={"nvidia.com/gpu": "gpu.nvidia.com"},
    dra_serves_resources=True,
    generated_labels={"nvidia.com/gpu.product", "nvidia.com/gfd.timestamp"},
    kept_labels={"nvidia.com/gpu.product"},
)


@pytest.mark.parametrize(("resource", "works"), [("nvidia.com/gpu", True), ("gpu.intel.com/i915", False)])
def test_a_resource_works_if_a_class_serves_it(resource, works):
    (dependency,) = PLANNER.dependencies([resource], [])
    assert dependency.works_under_dra is works


def test_a_resource_needs_the_feature_gate():
    (dependency,) = replace(PLANNER, dra_serves_resources=False).dependencies(["nvidia.com/gpu"], [])
    assert not dependency.works_under_dra
    assert "DRAExtendedResource" in dependency.explanation


@pytest.mark.parametrize(
    ("label", "works"), [("nvidia.com/gpu.product", True), ("nvidia.com/gfd.timestamp", False)]
)
def test_a_label_works_if_gpuyard_writes_it(label, works):
    (dependency,) = PLANNER.dependencies([], [label])
    assert dependency.works_under_dra is works


def test_what_the_move_does_not_affect_is_left_out():
    assert PLANNER.dependencies(["example.com/fpga"], ["pool"]) == []
