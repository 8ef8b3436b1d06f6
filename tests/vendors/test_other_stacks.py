"""Which DaemonSets and pods are taken for which component of another stack."""

import pytest

from gpuyard.api.labels import MANAGED_BY
from gpuyard.vendors.other_stacks import (
    clashing_switch_labels,
    recognize_daemon_set,
    recognize_pod,
    stack_components,
)
from gpuyard.vendors.stack_components import Role
from tests.support.other_stacks import DRIVER, MIG_MANAGER, PLUGIN, SWITCH, daemon_set, operand

PLUGIN_IMAGE = "nvcr.io/nvidia/k8s-device-plugin:v0.20.0"


def test_no_component_of_an_operator_is_taken_for_an_earlier_one():
    for vendor, component in stack_components():
        if component.app:
            found = recognize_daemon_set(daemon_set(component.app, component.switch_label, registers=True))
            assert (found.vendor, found.component) == (vendor, component)
            assert found.switch_label == component.switch_label


@pytest.mark.parametrize(
    ("name", "fields", "role"),
    [
        ("nvdp-nvidia-device-plugin", {"image": PLUGIN_IMAGE, "registers": True}, Role.DEVICE_PLUGIN),
        ("nvdp-nvidia-device-plugin-gpu-feature-discovery", {"image": PLUGIN_IMAGE}, Role.FEATURE_DISCOVERY),
        ("cut-short", {"image": PLUGIN_IMAGE, "containers": ["mps-control-daemon-ctr"]}, Role.MPS_DAEMON),
        ("nvidia-gpu-device-plugin-large-cos", {"registers": True}, Role.DEVICE_PLUGIN),
        ("nvidia-driver-installer", {}, Role.DRIVER),
        ("metrics", {"image": "nvcr.io/nvidia/k8s/dcgm-exporter:4"}, Role.EXPORTER),
        ("engine", {"image": "nvcr.io/nvidia/cloud-native/dcgm:4"}, Role.DCGM),
        (
            "dra-driver-nvidia-gpu-kubelet-plugin",
            {"containers": ["compute-domains", "gpus"], "registers": True},
            Role.DRA_DRIVER,
        ),
        (
            "dra-driver-nvidia-gpu-kubelet-plugin",
            {"containers": ["compute-domains"], "registers": True},
            Role.COMPUTE_DOMAIN_DRIVER,
        ),
        ("p-device-plugin", {"image": "intel/intel-gpu-plugin:0.35", "registers": True}, Role.DEVICE_PLUGIN),
        ("p-xpu-manager", {}, Role.EXPORTER),
    ],
)
def test_what_a_chart_or_a_cloud_runs_is_known_by_name_and_has_no_switch(name, fields, role):
    found = recognize_daemon_set(daemon_set(name, **fields))
    assert (found.role, found.switch_label) == (role, None)


def test_a_renamed_plugin_is_known_by_its_switch_and_its_mount():
    found = recognize_daemon_set(daemon_set("renamed", PLUGIN, registers=True))
    assert (found.role, found.switch_label) == (Role.DEVICE_PLUGIN, PLUGIN)


@pytest.mark.parametrize(
    "item",
    [
        daemon_set("log-shipper", PLUGIN),
        daemon_set("rdma-device-plugin", registers=True),
        daemon_set("pull-images", image=PLUGIN_IMAGE),
        daemon_set("gpuyard-dcgm-exporter-dp", labels=MANAGED_BY),
    ],
)
def test_other_daemon_sets_and_our_own_are_no_component(item):
    assert recognize_daemon_set(item) is None


def test_a_pod_counts_only_if_another_stacks_daemon_set_made_it():
    def pod(**labels):
        spec = {"containers": [{"name": "nvidia-driver-ctr", "image": "nvcr.io/nvidia/driver:580"}]}
        return {"metadata": {"name": "p-abcde", "labels": labels}, "spec": spec}

    made = {"pod-template-generation": "1"}
    assert recognize_pod(pod(**made)).role is Role.DRIVER
    assert recognize_pod(pod()) is None
    assert recognize_pod(pod(**made, **{"app.kubernetes.io/name": "gpuyard-driver"})) is None


def test_the_driver_the_toolkit_and_the_validator_may_stay():
    assert not recognize_daemon_set(operand(DRIVER)).clashes
    clashing = set(clashing_switch_labels())
    assert {PLUGIN, MIG_MANAGER, SWITCH + "gpu-feature-discovery", SWITCH + "dcgm-exporter"} <= clashing
    assert not {DRIVER, SWITCH + "container-toolkit", SWITCH + "operator-validator"} & clashing
