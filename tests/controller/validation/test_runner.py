"""How the pods and claims of past validations are removed."""

import asyncio

from gpuyard.controller.validation.runner import ValidationRunner
from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.kube.errors import ApiError
from tests.controller.maintenance.fake_cluster import NAMESPACE, FakeApi, FakeContext, pod


class ApiWithoutDra(FakeApi):
    """Lists as the real client does, from a server that has one validation pod and serves no claims."""

    list_or_none = Client.list_or_none
    list_metadata = Client.list_metadata

    async def list_pages(self, path, *_, **__):
        if path != kinds.POD.path(NAMESPACE):
            raise ApiError(404, "the server could not find the requested resource")
        yield {"items": [pod("finished", namespace=NAMESPACE)]}


def test_pods_are_removed_in_a_cluster_that_serves_no_resource_claims():
    context = FakeContext(ApiWithoutDra(), resourceRegistration="dp")
    assert asyncio.run(ValidationRunner(context).prune())
    assert context.api.deleted == ["finished"]
