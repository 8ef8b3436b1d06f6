"""The built-in DeviceClasses on a cluster that does not serve DRA."""

from gpuyard.controller.clusterpolicy.components import (
    builtin_device_classes,
)
from tests.controller.clusterpolicy.builders import snapshot, spec


def test_dra_mode_on_a_cluster_without_dra_is_reported():
    assert builtin_device_classes.plan(snapshot(made={})).condition.reason == "DRAUnavailable"


def test_dp_mode_on_a_cluster_without_dra_has_no_condition():
    assert builtin_device_classes.plan(snapshot(spec(resourceRegistration="dp"), made={})).condition is None
