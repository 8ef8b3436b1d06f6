"""Which changes to a GPUDriver and its ConfigMaps touch a node, and which do not."""

import asyncio
import base64
from dataclasses import replace

import pytest

from gpuyard.api.maintenance import DRIVER_LABEL, MAINTENANCE_ANNOTATION, MaintenanceStep
from gpuyard.controller.cache.views import DriverPod
from gpuyard.controller.gpudriver.reconciler import GpuDriverReconciler
from gpuyard.controller.maintenance.snapshot import FleetSnapshot
from gpuyard.domain.node_annotations import ActiveMaintenance, MaintenanceState, to_annotation
from gpuyard.kube import kinds
from tests.controller.maintenance.fake_cluster import NAMESPACE, FakeContext, physical_gpu, sample

# The first release gave these to the nodes and pods of the stored GPUDriver, without and with RDMA and `env`.
GROUP = "h100.f0507436ed"
REVISION = "7c7525c7cb"
RDMA_REVISION = "c50e9eb194"
RUNNING = DriverPod("driver", "uid", "node", GROUP, REVISION, True, True, False, 0, None)
FAILING = replace(RUNNING, started=False, ready=False, problem="nvidia-driver-ctr exited with 1")
PARAMETERS = {"kernelModuleConfig": {"name": "config"}}


class Reconciled:
    """One reconcile of the stored GPUDriver with these further fields, and of a node with one GPU.

    `older` is the name and the further fields of an older GPUDriver.
    """

    def __init__(
        self,
        fields=None,
        config_map=None,
        pod=RUNNING,
        driver="nvidia",
        os="ubuntu 24.04",
        active=None,
        older=None,
        refused_name=None,
    ):
        context = FakeContext()
        self.api = context.api
        self.api.refused_name = refused_name
        if older:
            name, older_fields = older
            older_item = sample("gpudrivers", name, **older_fields)
            older_item["metadata"]["creationTimestamp"] = "0"
            self.api.add(kinds.GPU_DRIVER, older_item)
        item = sample("gpudrivers", "h100", **(fields or {}))
        self.api.add(kinds.GPU_DRIVER, item)
        if config_map:
            self.api.add(
                kinds.CONFIG_MAP, config_map | {"metadata": {"name": "config", "namespace": NAMESPACE}}
            )
        node = context.add_node(labels=item["spec"]["nodeSelector"] | ({DRIVER_LABEL: GROUP} if pod else {}))
        node["metadata"]["annotations"] = {
            MAINTENANCE_ANNOTATION: to_annotation(MaintenanceState(current=active))
        }
        context.gpus = [physical_gpu(driver, os)]
        context.driver_pods = [pod] if pod else []

        self.reconciler = GpuDriverReconciler(context)
        asyncio.run(self.reconciler.reconcile())
        rollouts = asyncio.run(self.reconciler.rollouts(FleetSnapshot.from_cache(context)))
        self.rollout = next((rollout for rollout in rollouts if rollout.owner == "driver/h100"), None)
        self.node = next(iter(self.status("h100")["nodes"]), None)
        (self.ready,) = self.status("h100")["conditions"]

    def status(self, name):
        return self.api.objects[kinds.GPU_DRIVER.path(name=name)]["status"]

    @property
    def pod_annotations(self):
        return self.api.created[0]["spec"]["template"]["metadata"]["annotations"]


@pytest.mark.parametrize(
    ("fields", "revision"),
    [
        ({}, REVISION),
        (
            {"rdma": {"enabled": True, "useHostMofed": False}, "env": [{"name": "A", "value": "b"}]},
            RDMA_REVISION,
        ),
        ({"repoConfig": {"name": "config"}, "certConfig": {"name": "config"}}, REVISION),
    ],
)
def test_neither_an_upgrade_of_gpuyard_nor_a_mirror_touches_a_running_driver(fields, revision):
    result = Reconciled(fields, {"data": {"file": "text"}}, replace(RUNNING, digest=revision))
    assert result.rollout.tasks == {}
    assert result.api.deleted == []
    assert result.node["step"] == "Done"
    (daemon_set,) = result.api.created
    assert daemon_set["metadata"]["name"] == "gpuyard-driver-h100-f0507436ed"
    assert daemon_set["spec"]["updateStrategy"] == {"type": "OnDelete"}


def test_a_change_of_the_module_parameters_or_of_the_source_of_ofed_is_rolled_out():
    results = [Reconciled(PARAMETERS, {"data": {"nvidia.conf": f"NVreg_A={value}"}}) for value in (0, 1)]
    results += [Reconciled({"rdma": {"enabled": True, "useHostMofed": value}}) for value in (False, True)]
    assert len({result.rollout.revision for result in results}) == 4
    for result in results:
        assert list(result.rollout.tasks) == ["node"]
        assert result.api.deleted == []


def test_maintenance_waits_until_a_changed_spec_has_reached_the_daemon_sets():
    result = Reconciled()
    assert result.reconciler.is_up_to_date()
    result.api.objects[kinds.GPU_DRIVER.path(name="h100")]["metadata"]["generation"] += 1
    assert not result.reconciler.is_up_to_date()


@pytest.mark.parametrize(
    "config_map",
    [
        {"data": {"NVIDIA.conf": "\ufeff# Why.\r\nNVreg_A=1 # Why.\r\n\r\nNVreg_B=2", "nvidia-uvm.conf": ""}},
        {"binaryData": {"nvidia.conf": base64.b64encode("NVreg_A=1\r\nNVreg_B=2\r\n".encode("utf-8-sig"))}},
        {"binaryData": {"nvidia.conf": base64.b64encode("NVreg_A=1 # Für\nNVreg_B=2".encode("latin-1"))}},
    ],
)
def test_module_parameters_from_another_editor_read_like_clean_ones(config_map):
    clean = Reconciled(PARAMETERS, {"data": {"nvidia.conf": "NVreg_A=1\nNVreg_B=2\n"}}).pod_annotations
    assert clean["gpuyard.dev/module-parameters.nvidia"] == "NVreg_A=1\nNVreg_B=2\n"
    assert Reconciled(PARAMETERS, config_map).pod_annotations == clean


@pytest.mark.parametrize(
    ("field", "config_map", "message"),
    [
        ("repoConfig", None, "there is no ConfigMap config in the namespace gpuyard"),
        ("certConfig", None, "there is no ConfigMap config"),
        ("kernelModuleConfig", None, "there is no ConfigMap config"),
        ("certConfig", {"data": {f"{number}.crt": "" for number in range(65)}}, "more than 64 keys"),
        ("kernelModuleConfig", {"data": {"nvidia_uvm.conf": "a=1"}}, "has the key nvidia_uvm.conf"),
        ("kernelModuleConfig", {"data": {"nvidia.conf": "options nvidia a=1"}}, "give only NAME=VALUE"),
        ("kernelModuleConfig", {"data": {"nvidia.conf": "a=1\n" * 2049}}, "more than 8192 characters"),
        (
            "kernelModuleConfig",
            {"binaryData": {"nvidia.conf": base64.b64encode("a=1".encode("utf-16"))}},
            "save the file as UTF-8",
        ),
    ],
)
def test_a_config_map_that_cannot_be_used_changes_nothing_but_the_status(field, config_map, message):
    result = Reconciled({field: {"name": "config"}, "version": "580"}, config_map)
    assert result.ready["status"] == "False"
    assert result.ready["reason"] == "BadReference"
    assert result.ready["message"].startswith(f"{field}: ")
    assert message in result.ready["message"]
    assert result.rollout.tasks == {}
    assert result.api.created == []
    assert result.api.deleted == []


def test_a_node_whose_driver_is_being_replaced_finishes_when_the_config_map_goes():
    active = ActiveMaintenance(
        owner="driver/h100",
        revision="new",
        vendor="nvidia",
        step=MaintenanceStep.ACTING,
        started=0,
        since=0,
        subject="old",
    )
    result = Reconciled(PARAMETERS, pod=replace(RUNNING, digest="new"), active=active)
    assert list(result.rollout.tasks) == ["node"]
    assert result.rollout.revision == "new"
    assert asyncio.run(result.rollout.action("node", active)) is None
    assert result.api.deleted == []


def test_a_failing_pod_is_recreated_for_a_new_template():
    assert Reconciled(pod=FAILING, driver="nouveau").api.deleted == ["driver"]


def test_a_failing_pod_of_the_present_template_is_kept():
    template = Reconciled(pod=FAILING, driver="nouveau").pod_annotations["gpuyard.dev/driver-template"]
    assert Reconciled(pod=replace(FAILING, template=template), driver="nouveau").api.deleted == []


@pytest.mark.parametrize(
    ("pod", "driver"),
    [
        (replace(FAILING, problem=None), "nouveau"),
        (replace(FAILING, digest="another"), "nouveau"),
        (FAILING, "nvidia"),
    ],
    ids=["it is only slow", "it is of another driver", "the module is loaded"],
)
def test_a_new_template_replaces_no_other_unready_pod(pod, driver):
    assert Reconciled(pod=pod, driver=driver).api.deleted == []


@pytest.mark.parametrize("fields", [{"version": "580"}, {"usePrecompiled": True}])
def test_a_node_whose_gpus_are_all_passed_through_keeps_the_driver_that_it_has(fields):
    result = Reconciled(fields, driver="vfio-pci")
    assert result.rollout.tasks == {}
    assert result.node["step"] == "Waiting"
    assert "bound to vfio-pci" in result.node["blocker"]
    assert not any(DRIVER_LABEL in patch["metadata"].get("labels", {}) for patch in result.api.patched)


@pytest.mark.parametrize(
    ("driver", "os", "blocker"),
    [
        ("vfio-pci", "ubuntu 24.04", "bound to vfio-pci"),
        ("nouveau", "talos 1.9", "not supported on the OS 'talos'"),
    ],
)
def test_a_node_on_which_the_install_cannot_work_is_left_alone(driver, os, blocker):
    result = Reconciled({"repoConfig": {"name": "config"}}, {"data": {"file": ""}}, None, driver, os)
    assert result.node["step"] == "LeftAlone"
    assert blocker in result.node["blocker"]
    assert result.api.created == []


@pytest.mark.parametrize("older", [None, ("all", {"nodeSelector": {}})])
def test_a_pool_that_cannot_be_parsed_keeps_its_nodes(older):
    result = Reconciled({"kernelModuleType": "of-a-later-release"}, older=older)
    assert [patch for patch in result.api.patched if "status" not in patch] == []
    assert result.api.created == []
    assert result.api.deleted == []
    assert result.rollout is None
    assert result.node["step"] == "LeftAlone"
    assert result.ready["reason"] == "Invalid"
    assert "spec.kernelModuleType" in result.ready["message"]


def test_a_pools_failure_is_not_blamed_on_one_whose_name_it_contains():
    result = Reconciled(
        {"nodeSelector": {}}, older=("h100-new", {"nodeSelector": {}}), refused_name="h100-new"
    )
    assert result.ready["reason"] == "NoNodes"
    assert result.rollout.strategy.paused is None
    assert result.status("h100-new")["conditions"][0]["reason"] == "ApplyFailed"
