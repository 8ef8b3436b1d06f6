"""What `migrate plan` makes of a cluster of which the user may read only a part."""

import asyncio

import pytest

from gpuyard.api.modes import Mode
from gpuyard.cli.kubectl.commands.migrate.plan import plan_migration
from gpuyard.cli.kubectl.commands.migrate.selection import select_nodes
from gpuyard.kube.errors import ApiError
from tests.cli.kubectl.commands.migrate_plan.cluster import SLICED, Cluster, Plan

COLUMNS = ("Vendor", "Model", "Serial", "UUID", "Phase", "State", "Message", "Cordoned", "InUse")


class Api:
    """It serves a time-sliced node whose config has been imported, and refuses one resource."""

    def __init__(self, forbidden=None):
        self.cluster = Cluster()
        self.cluster.add_sliced_node("sliced")
        self.forbidden = forbidden
        spec = {"resourceRegistration": "none", "nvidia": {"devicePluginConfigMap": "configs"}}
        self.policies = [{"spec": spec, "status": {"agents": {"ready": 1}, "namespace": "gpus"}}]

    def check(self, path):
        if self.forbidden in path.split("/"):
            raise ApiError(403, "forbidden")

    async def list_table(self, path):
        row = dict.fromkeys(COLUMNS, "")
        return [
            row | {"Name": gpu.name, "Node": gpu.node, "Slot": "slot"} for gpu in self.cluster.inputs.gpus
        ]

    async def list_or_none(self, path, query=None):
        self.check(path)
        if path.endswith("/nodes"):
            return list(self.cluster.inputs.nodes.values())
        return self.policies if path.endswith("gpuyard.dev/v1alpha1/clusterpolicies") else []

    async def get_or_none(self, path, query=None):
        self.check(path)
        if path == "/api/v1/namespaces/gpus/configmaps/configs":
            return {"data": {"sliced": SLICED}}
        return next(gpu.body for gpu in self.cluster.inputs.gpus if path.endswith(gpu.name))

    def plan(self):
        async def run():
            selection = await select_nodes(self, [], None)
            return await plan_migration(self, selection, dict.fromkeys(selection.nodes, Mode.DP))

        return Plan(asyncio.run(run()))


def test_the_policys_config_map_is_read_from_gpuyards_namespace():
    plan = Api().plan()
    assert plan.is_clear
    assert plan.nodes["sliced"]["willOffer"] == "20 nvidia.com/gpu"


@pytest.mark.parametrize(
    "resource",
    ["pods", "replicasets", "resourceclaimtemplates", "runtimeclasses", "configmaps", "gpucordons"],
)
def test_a_refused_read_is_named_and_is_no_all_clear(resource):
    plan = Api(resource).plan()
    assert not plan.is_clear
    assert "the plan is incomplete" in plan.text
    assert resource.removesuffix("s") in plan.text.partition("Not known: you may not")[2].lower()


def test_without_a_policy_nothing_is_predicted():
    api = Api()
    api.policies = []
    plan = api.plan()
    assert not plan.is_clear
    assert "no ClusterPolicy in force" in plan.text
    assert plan.nodes["sliced"]["willOffer"] == "unknown"


def test_a_gpu_node_that_no_agent_has_described_is_not_passed_over():
    api = Api()
    api.cluster.add_node("unseen", gpus=0, offers={"nvidia.com/gpu": 8})
    plan = api.plan()
    assert not plan.is_clear
    assert "gpuyard knows no GPU on unseen" in plan.text
