"""What the first release left in a cluster, under today's CRDs and controller."""

import asyncio
import json

from e2e.sandbox.kubeapi import CLASSES
from e2e.suites.scenario import Scenario
from gpuyard.controller.disruption import budget
from gpuyard.controller.framework.apply import is_ours
from gpuyard.kube.client import Client
from tests.samples import SAMPLES

CONFIG_MAPS = "/api/v1/namespaces/gpuyard/configmaps"


def test_every_stored_resource_is_accepted_whole(env):
    plurals = {
        item["spec"]["names"]["kind"]: item["spec"]["names"]["plural"]
        for item in env.api.get("/apis/apiextensions.k8s.io/v1/customresourcedefinitions")["items"]
        if item["spec"]["group"] == "gpuyard.dev"
    }
    for kind, plural in plurals.items():
        sample = json.loads((SAMPLES / f"resources/{plural}.json").read_text())
        path = f"/apis/gpuyard.dev/v1alpha1/{plural}"
        name = sample["metadata"]["name"]
        stored = env.api.create(path, sample, fieldValidation="Strict")
        if kind != "GPUHealthRecord":  # It has no status subresource.
            stored = env.api.patch(f"{path}/{name}/status", {"status": sample["status"]})
        env.api.delete(f"{path}/{name}")
        assert contains(stored, sample), kind
    assert len(plurals) == 10


def contains(whole, part):
    """A later release may add fields with defaults."""
    if isinstance(part, dict):
        return all(key in whole and contains(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(contains, whole, part))
    return whole == part


class TestFirstReleasesObjects(Scenario):
    def test_its_device_class_is_still_ours(self, env):
        made = env.api.create(
            CLASSES, json.loads((SAMPLES / "resources/deviceclass.json").read_text()), dryRun="All"
        )
        assert is_ours(made)

    def test_its_places_in_the_budget_still_count(self, env):
        env.add_object(
            CONFIG_MAPS, budget.NAME, data={budget.KEY: (SAMPLES / "controller/ledger.json").read_text()}
        )

        async def places():
            client = await Client.connect(str(env.cluster.kubeconfig), 60)
            try:
                return await budget.DisruptionBudget(client, "gpuyard").nodes_disrupted_by("unhealthy")
            finally:
                await client.aclose()

        assert asyncio.run(places()) == ["node-0"]
