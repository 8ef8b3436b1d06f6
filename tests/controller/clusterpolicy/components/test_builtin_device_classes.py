"""The built-in DeviceClasses, and which of them stands for each extended resource."""

from dataclasses import replace

import pytest

from e2e.sandbox.names import NVIDIA, NVIDIA_GPU
from gpuyard.allocator.kueue.config import KueueConfig
from gpuyard.allocator.resource_classes import MAX_RESOURCE_CLASSES
from gpuyard.controller.cache.views import SliceView
from gpuyard.controller.clusterpolicy.components import builtin_device_classes, kueue_quotas
from gpuyard.domain.attributes import encode
from gpuyard.kube import kinds
from tests.controller.clusterpolicy.builders import node, snapshot, spec

OWN = "gpu.nvidia.gpuyard.dev"
SHARED = "nvidia.com/gpu.shared"
WHOLE = ("gpu", None)
SINGLE = ("mig", NVIDIA_GPU)


def fleet(*devices, stored=(), **fields):
    """Each device is its type and its extended resource."""
    bodies = [
        {"name": f"d{n}", "attributes": encode({"type": kind, "gpuyard.dev/extendedResource": resource})}
        for n, (kind, resource) in enumerate(devices)
    ]
    content = {"driver": NVIDIA, "nodeName": "a", "pool": {"name": "a"}, "devices": bodies}
    defaults = {"nodes": node("a"), "extended_resources": True}
    return snapshot(
        made={kinds.DEVICE_CLASS: [{"metadata": {"name": name}} for name in stored]},
        slices=[SliceView.from_object({"metadata": {}, "spec": content})],
        **defaults | fields,
    )


def holders(seen):
    """Return NVIDIA's resources by class, in the order of writing. None removes a stored one."""
    return {
        item["metadata"]["name"]: item["spec"]["extendedResourceName"]
        for item in builtin_device_classes.plan(seen).objects
        if "extendedResourceName" in item["spec"] and "nvidia" in item["metadata"]["name"]
    }


def message(seen):
    return builtin_device_classes.plan(seen).condition.message


def test_dra_mode_on_a_cluster_without_dra_is_reported():
    assert builtin_device_classes.plan(snapshot(made={})).condition.reason == "DRAUnavailable"


def test_dp_mode_on_a_cluster_without_dra_has_no_condition():
    assert builtin_device_classes.plan(snapshot(spec(resourceRegistration="dp"), made={})).condition is None


@pytest.mark.parametrize(
    ("seen", "wanted"),
    [
        (fleet(WHOLE), {NVIDIA: NVIDIA_GPU}),
        (fleet(WHOLE, SINGLE), {NVIDIA: None, OWN: NVIDIA_GPU}),
        (fleet(("gpu", SHARED)), {NVIDIA: None, OWN: NVIDIA_GPU, "gpu.shared.nvidia.gpuyard.dev": SHARED}),
        (
            fleet(("mig", "nvidia.com/mig-1g.5gb")),
            {NVIDIA: NVIDIA_GPU, "mig-1g.5gb.nvidia.gpuyard.dev": "nvidia.com/mig-1g.5gb"},
        ),
        (fleet(stored=[OWN]), {NVIDIA: None, OWN: NVIDIA_GPU}),
        (fleet(policy=spec(nvidia={"devicePluginConfigMap": "configs"})), {NVIDIA: None, OWN: NVIDIA_GPU}),
        (fleet(stored=[OWN], policy=spec(vendors=["intel"])), {}),
        (fleet(SINGLE, extended_resources=False), {}),
    ],
)
def test_a_resource_has_one_class_and_is_given_up_before_it_is_taken(seen, wanted):
    assert list(holders(seen).items()) == list(wanted.items())


@pytest.mark.parametrize(
    "resource", ["nvidia.com/gpu.' || true", "nvidia.com/gpu.A", "cpu", "a.example/gpu", "gpu.intel.com/xe"]
)
def test_a_malformed_or_foreign_resource_in_a_slice_gets_no_class(resource):
    assert holders(fleet(("mig", resource))) == {NVIDIA: NVIDIA_GPU}


def test_the_number_of_classes_is_limited_and_existing_ones_stay():
    devices = [("mig", f"nvidia.com/mig-{n}") for n in range(MAX_RESOURCE_CLASSES + 50)]
    seen = fleet(*devices, stored=["mig-z.nvidia.gpuyard.dev"])
    assert len(holders(seen)) == MAX_RESOURCE_CLASSES + 1
    assert "mig-z.nvidia.gpuyard.dev" in holders(seen)
    assert f"{MAX_RESOURCE_CLASSES} resources at most" in message(seen)


def test_a_resource_that_anothers_class_stands_for_gets_no_second_class():
    theirs = {"foreign_classes": {NVIDIA: NVIDIA_GPU}}
    assert OWN not in holders(fleet(SINGLE, stored=[OWN], **theirs))
    assert f"kubectl patch deviceclass {NVIDIA} " in message(fleet(SINGLE, **theirs))
    assert "kubectl" not in message(fleet(WHOLE, **theirs))
    assert OWN in holders(fleet(SINGLE, foreign_classes={NVIDIA: None}))


def test_the_resource_stays_in_its_quota_until_kueue_knows_the_new_class():
    plugin_node = node("a") | node("b", **{NVIDIA_GPU: 4})
    before = fleet(WHOLE, SINGLE, SINGLE, nodes=plugin_node, kueue_config=KueueConfig({NVIDIA: "gpus"}))
    assert holders(before) == {NVIDIA: NVIDIA_GPU}
    assert f"{OWN}; add that class beside {NVIDIA}" in message(before)
    assert kueue_quotas.gpu_quotas(before).totals == {"gpus": 5}

    after = replace(before, kueue_config=KueueConfig({NVIDIA: "gpus", OWN: "gpus"}))
    assert holders(after) == {NVIDIA: None, OWN: NVIDIA_GPU}
    assert kueue_quotas.gpu_quotas(after).totals == {"gpus": 7}


def test_every_stale_resource_of_a_node_is_in_the_command_that_removes_them():
    stale = replace(node("a")["a"], stale_plugin_resources=frozenset([NVIDIA_GPU, SHARED]))
    said = message(fleet(("gpu", SHARED), nodes={"a": stale}))
    assert f'"allocatable": {{"{NVIDIA_GPU}": null, "{SHARED}": null}}' in said
