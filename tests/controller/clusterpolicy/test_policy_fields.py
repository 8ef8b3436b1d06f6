"""The effect of single fields of the policy, in whichever part of gpuyard acts on them."""

import asyncio
from dataclasses import replace

import pytest

from e2e.sandbox.names import SLOTS
from gpuyard.api.modes import Mode
from gpuyard.controller.clusterpolicy.components import kmm, runtimes
from gpuyard.controller.clusterpolicy.components.agent_config import agent_config
from gpuyard.controller.config import Installation
from gpuyard.controller.export.credentials import resolve_destination
from gpuyard.controller.maintenance.snapshot import FleetSnapshot
from gpuyard.controller.validation.pod_spec import pod_spec
from gpuyard.domain.cordon import Cordon, CordonTarget
from gpuyard.domain.export_destinations import S3
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.pci import PciDevice
from gpuyard.kubeletplugin.health import rules
from gpuyard.kubeletplugin.state import NodeState
from tests.controller.clusterpolicy.builders import node, snapshot, spec
from tests.kubeletplugin.resourceslice.test_consumable_capacity import slices_of

GPU = Gpu("nvidia", PciDevice(SLOTS[0], 0x10DE), serial="1234")


def runtime_arguments(**settings):
    policy = spec(runtime={"configure": ["crio"], "toolkitImage": "toolkit:1", **settings})
    pods = [i["spec"]["template"]["spec"] for i in runtimes.plan(snapshot(policy)).objects if "spec" in i]
    return {flag for pod in pods for flag in pod["containers"][0]["args"]}


def test_set_as_default_makes_nvidia_the_runtimes_default_handler():
    assert runtime_arguments(setAsDefault=True) - runtime_arguments() == {"--default-handler=nvidia"}


def test_legacy_hook_installs_the_toolkits_hook():
    added = runtime_arguments(legacyHook=True) - runtime_arguments()
    assert added == {"--hook=/usr/local/nvidia/toolkit/nvidia-container-runtime-hook"}


def kmm_container(mapping, **settings):
    policy = spec(kernelModule={"kernelMappings": [{"regexp": ".*", **mapping}], **settings})
    (module,) = kmm.plan(snapshot(policy)).objects
    return module["spec"]["moduleLoader"]["container"]


def test_build_arguments_reach_kmm():
    build = {"dockerfileConfigMap": {"name": "xe"}, "buildArgs": [{"name": "BRANCH", "value": "main"}]}
    assert kmm_container({"build": build})["kernelMappings"][0]["build"] == build


def test_registry_tls_settings_reach_kmm_for_the_module_or_for_one_mapping():
    mapping = {"containerImage": "registry.example/xe:1", "registryTLS": {"insecure": True}}
    container = kmm_container(mapping, registryTLS={"insecureSkipTLSVerify": True})
    assert container["registryTLS"] == {"insecureSkipTLSVerify": True}
    assert container["kernelMappings"][0]["registryTLS"] == {"insecure": True}


def test_an_s3_exporter_writes_to_its_region_under_its_partition_pattern():
    s3 = {"bucket": "gpus", "region": "eu-north-1", "partitionPattern": "%Y/%m"}
    (exporter,) = spec(
        inventory={"exporters": [{"name": "lake", "type": "s3", "s3": s3}]}
    ).inventory.exporters
    # An exporter without credentials reads no Secret, and so needs no client.
    destination = asyncio.run(resolve_destination(None, "gpuyard", exporter))
    assert destination == S3("gpus", region="eu-north-1", partition_pattern="%Y/%m")


@pytest.mark.parametrize(
    ("device_taints", "taints_by_device"), [(True, [["gpuyard.dev/cordoned"]]), (False, [])]
)
def test_without_device_taints_a_cordoned_gpu_leaves_its_slice(device_taints, taints_by_device):
    state = NodeState(
        agent_config(spec(vendors=["nvidia"], health={"deviceTaints": device_taints})),
        mode=Mode.DRA,
        is_leader=True,
        gpus={"nvidia": [GPU]},
        cordons=[Cordon("repair", CordonTarget.by_serial(GPU.serial), "fan", False, "2026-01-01T00:00:00Z")],
        layouts=(),
        classes=(),
        physical_gpus={},
        external_allocations=(),
    )
    devices = [device for item in slices_of(state, "v1.35.0") for device in item["spec"].get("devices", ())]
    assert [[taint["key"] for taint in device["taints"]] for device in devices] == taints_by_device


@pytest.mark.parametrize(("threshold", "faults"), [(85, ["MemoryTemperature"]), (95, [])])
def test_memory_above_its_temperature_threshold_is_a_fault(threshold, faults):
    config = agent_config(spec(health={"memoryTemperatureThreshold": threshold}))
    readings = {"memory_temperature": 90, "core_temperature": 90}
    health = rules.after_check(rules.GpuHealth(), GPU, readings, {}, config, rules.CheckTime(1000, "boot"))
    assert [fault.kind for fault in health.faults] == faults


@pytest.mark.parametrize(("on_node", "limits"), [(["rdma/hca"], {"rdma/hca": 1}), ([], {})])
def test_a_validation_pod_requests_the_rdma_resource_if_its_node_has_it(on_node, limits):
    nodes = {"node": replace(node("node")["node"], resources=frozenset(on_node))}
    policy = spec(validation={"rdmaResource": "rdma/hca"})
    fleet = FleetSnapshot(policy, Installation("gpuyard", "image"), nodes, {}, {})
    (container,) = pod_spec(fleet, "node", "claim", [GPU])["containers"]
    assert container["resources"]["limits"] == limits
