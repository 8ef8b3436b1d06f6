"""Which changes to a GPUDriver and its ConfigMaps touch a node, and which do not."""

import asyncio
import base64
import json
from dataclasses import replace
from decimal import Decimal
from types import SimpleNamespace

import pytest

from gpuyard.api.maintenance import DRIVER_LABEL, MaintenanceStep
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView
from gpuyard.controller.cache.views import DriverPod, NodeView
from gpuyard.controller.config import Installation
from gpuyard.controller.gpudriver.reconciler import GpuDriverReconciler
from gpuyard.controller.maintenance.rollout import FleetSnapshot
from gpuyard.domain.node_annotations import ActiveMaintenance, MaintenanceState
from gpuyard.kube.errors import ApiError
from tests.controller.clusterpolicy.components.test_agent import spec
from tests.samples import SAMPLES

# The first release gave these to the nodes and pods of the stored GPUDriver, without and with RDMA and `env`.
GROUP, REVISION, RDMA_REVISION = "h100.f0507436ed", "7c7525c7cb", "c50e9eb194"
RUNNING = DriverPod("driver", "uid", "node", GROUP, REVISION, True, True, False, 0, None)
FAILING = replace(RUNNING, started=False, ready=False, problem="nvidia-driver-ctr exited with 1")
PARAMETERS = {"kernelModuleConfig": {"name": "config"}}


class Api:
    """Serves one ConfigMap, and notes what is written."""

    def __init__(self, config_map, refused=None):
        self.refused = refused
        self.config_map, self.created, self.deleted, self.patches = config_map, [], [], []

    async def find(self, path):
        return self.config_map if path.endswith("/configmaps/config") else None

    async def items(self, *_):
        return []

    async def create(self, _, body):
        if self.refused and self.refused in body["metadata"]["name"]:
            raise ApiError(403, "a webhook has refused it")
        self.created.append(body)
        return body

    async def delete(self, path, _):
        self.deleted.append(path.rpartition("/")[2])

    async def patch(self, _, body, *__):
        self.patches.append(body)

    async def replace(self, _, body):
        self.patches.append(body)


def card(driver, os):
    body = json.loads((SAMPLES / "resources/physicalgpus.json").read_text())
    body["metadata"]["generation"] = 1
    body["status"]["driverBinding"]["driver"] = driver
    body["status"]["nodeInfo"] |= {"os": os, "gpuCount": 1}
    slot = PhysicalGpuView.from_object(body)
    return replace(slot, gpu=replace(slot.gpu, host_driver=False))


def reconcile(
    fields=None,
    config_map=None,
    pod=RUNNING,
    driver="nvidia",
    os="ubuntu 24.04",
    current=None,
    other=None,
    refused=None,
):
    """One pass over the stored GPUDriver with these further fields, and a node with one card.

    `other` is the name and the further fields of an older GPUDriver.
    """
    item = json.loads((SAMPLES / "resources/gpudrivers.json").read_text())
    item["metadata"] |= {"creationTimestamp": "1", "generation": 1, "resourceVersion": "1", "uid": "pool"}
    items = {"": item}
    if other:
        metadata = item["metadata"] | {"name": other[0], "creationTimestamp": "0"}
        items = {"other": item | {"metadata": metadata, "spec": item["spec"] | other[1]}} | items
    item["spec"] |= fields or {}
    labels = item["spec"]["nodeSelector"] | ({DRIVER_LABEL: GROUP} if pod else {})
    view = FleetSnapshot(
        spec(),
        Installation("gpuyard", "image"),
        {"node": NodeView("node", labels, True, Decimal(1), Decimal(1), {})},
        {"node": [card(driver, os)]},
        {"node": MaintenanceState(current=current)},
    )
    api = Api(config_map, refused)
    drivers = GpuDriverReconciler(api, SimpleNamespace(drivers=items, driver_pods={"": pod} if pod else {}))
    rollouts = {rollout.owner: rollout for rollout in asyncio.run(drivers.rollouts(view))}
    rollout = rollouts.get("driver/h100")
    asyncio.run(drivers.report(view, {}))
    status = api.patches[-1]["status"]
    return SimpleNamespace(
        api=api, rollout=rollout, node=next(iter(status["nodes"]), None), ready=status["conditions"][0]
    )


def annotations(result):
    return result.api.created[0]["spec"]["template"]["metadata"]["annotations"]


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
    result = reconcile(fields, {"data": {"file": "text"}}, replace(RUNNING, digest=revision))
    assert (result.rollout.tasks, result.api.deleted, result.node["step"]) == ({}, [], "Done")
    (daemon_set,) = result.api.created
    assert daemon_set["metadata"]["name"] == "gpuyard-driver-h100-f0507436ed"
    assert daemon_set["spec"]["updateStrategy"] == {"type": "OnDelete"}


def test_module_parameters_and_the_source_of_ofed_are_rolled_out():
    results = [reconcile(PARAMETERS, {"data": {"nvidia.conf": f"NVreg_A={value}"}}) for value in (0, 1)]
    results += [reconcile({"rdma": {"enabled": True, "useHostMofed": value}}) for value in (False, True)]
    assert len({result.rollout.revision for result in results}) == 4
    assert [(list(result.rollout.tasks), result.api.deleted) for result in results] == [(["node"], [])] * 4


@pytest.mark.parametrize(
    "config_map",
    [
        {"data": {"NVIDIA.conf": "\ufeff# Why.\r\nNVreg_A=1 # Why.\r\n\r\nNVreg_B=2", "nvidia-uvm.conf": ""}},
        {"binaryData": {"nvidia.conf": base64.b64encode("NVreg_A=1\r\nNVreg_B=2\r\n".encode("utf-16"))}},
    ],
)
def test_module_parameters_from_another_editor_read_like_clean_ones(config_map):
    clean = annotations(reconcile(PARAMETERS, {"data": {"nvidia.conf": "NVreg_A=1\nNVreg_B=2\n"}}))
    assert clean["gpuyard.dev/module-parameters.nvidia"] == "NVreg_A=1\nNVreg_B=2\n"
    assert annotations(reconcile(PARAMETERS, config_map)) == clean


@pytest.mark.parametrize(
    ("field", "data", "message"),
    [
        ("repoConfig", None, "there is no ConfigMap config in the namespace gpuyard"),
        ("certConfig", None, "there is no ConfigMap config"),
        ("kernelModuleConfig", None, "there is no ConfigMap config"),
        ("certConfig", {f"{number}.crt": "" for number in range(65)}, "more than 64 keys"),
        ("kernelModuleConfig", {"nvidia_uvm.conf": "a=1"}, "has the key nvidia_uvm.conf"),
        ("kernelModuleConfig", {"nvidia.conf": "options nvidia a=1"}, "give only NAME=VALUE"),
        ("kernelModuleConfig", {"nvidia.conf": "a=1\n" * 2049}, "more than 8192 characters"),
    ],
)
def test_a_config_map_that_cannot_be_used_is_named_and_changes_nothing(field, data, message):
    result = reconcile({field: {"name": "config"}, "version": "580"}, data and {"data": data})
    assert (result.ready["status"], result.ready["reason"]) == ("False", "BadReference")
    assert result.ready["message"].startswith(f"{field}: ")
    assert message in result.ready["message"]
    assert (result.rollout.tasks, result.api.created, result.api.deleted) == ({}, [], [])


def test_a_node_whose_driver_is_being_replaced_is_seen_through_when_the_config_map_goes():
    current = ActiveMaintenance(
        owner="driver/h100",
        revision="new",
        vendor="nvidia",
        step=MaintenanceStep.ACTING,
        started=0,
        since=0,
        subject="old",
    )
    result = reconcile(PARAMETERS, pod=replace(RUNNING, digest="new"), current=current)
    assert (list(result.rollout.tasks), result.rollout.revision) == (["node"], "new")
    assert (asyncio.run(result.rollout.act("node", current)), result.api.deleted) == (None, [])


def test_only_a_failing_pod_of_the_same_driver_is_remade_for_a_new_template():
    remade = reconcile(pod=FAILING, driver="nouveau")
    assert remade.api.deleted == ["driver"]
    spared = (
        replace(FAILING, template=annotations(remade)["gpuyard.dev/driver-template"]),
        replace(FAILING, problem=None),
        replace(FAILING, digest="another"),
    )
    assert [reconcile(pod=pod, driver="nouveau").api.deleted for pod in spared] == [[], [], []]
    assert reconcile(pod=FAILING, driver="nvidia").api.deleted == []


@pytest.mark.parametrize("fields", [{"version": "580"}, {"usePrecompiled": True}])
def test_a_node_whose_cards_are_all_passed_through_keeps_the_driver_that_it_has(fields):
    result = reconcile(fields, driver="vfio-pci")
    assert (result.rollout.tasks, result.node["step"]) == ({}, "Waiting")
    assert "bound to vfio-pci" in result.node["blocker"]
    assert not any(DRIVER_LABEL in patch["metadata"].get("labels", {}) for patch in result.api.patches)


@pytest.mark.parametrize(
    ("driver", "os", "blocker"),
    [
        ("vfio-pci", "ubuntu 24.04", "bound to vfio-pci"),
        ("nouveau", "talos 1.9", "not supported on the OS 'talos'"),
    ],
)
def test_a_node_on_which_the_install_cannot_work_is_left_alone(driver, os, blocker):
    result = reconcile({"repoConfig": {"name": "config"}}, {"data": {"file": ""}}, None, driver, os)
    assert (result.node["step"], result.api.created) == ("LeftAlone", [])
    assert blocker in result.node["blocker"]


LATER = {"kernelModuleType": "of-a-later-release"}


@pytest.mark.parametrize("other", [None, ("all", {"nodeSelector": {}})])
def test_a_pool_that_cannot_be_parsed_keeps_its_nodes_and_says_why(other):
    result = reconcile(LATER, other=other)
    assert [patch for patch in result.api.patches if "status" not in patch] == []
    assert (result.api.created, result.api.deleted, result.rollout) == ([], [], None)
    assert (result.node["step"], result.ready["reason"]) == ("LeftAlone", "Invalid")
    assert "spec.kernelModuleType" in result.ready["message"]


def test_a_pools_failure_is_not_blamed_on_one_whose_name_it_contains():
    result = reconcile({"nodeSelector": {}}, other=("h100-new", {"nodeSelector": {}}), refused="h100-new")
    assert (result.ready["reason"], result.rollout.strategy.paused) == ("NoNodes", None)
    assert result.api.patches[-2]["status"]["conditions"][0]["reason"] == "ApplyFailed"
