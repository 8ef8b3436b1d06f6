"""A rejection by admission control is told from other failures by its status, whatever its words."""

import asyncio
from types import SimpleNamespace

import pytest

from gpuyard.kube.errors import ApiError
from gpuyard.kubeletplugin.allocations import PodInfo
from gpuyard.kubeletplugin.pods.annotator import PodAnnotator

PODS = {"strict/first": PodInfo("1"), "open/second": PodInfo("2")}


class Cluster:
    """It fails each patch in the namespace `strict`."""

    def __init__(self, error, may_patch=True):
        self.error = error
        self.may_patch = may_patch
        self.patched = []
        self.events = []
        self.annotator = PodAnnotator(self, SimpleNamespace(warning=lambda *event: self.events.append(event)))

    async def patch(self, path, body):
        if "/strict/" in path:
            raise self.error
        self.patched.append(path.rpartition("/")[2])

    async def create(self, path, body):
        assert body["spec"]["resourceAttributes"]["namespace"] == "strict"
        return {"status": {"allowed": self.may_patch}}

    def annotate(self):
        asyncio.run(self.annotator.annotate(PODS, dict.fromkeys(PODS, "{}")))


@pytest.mark.parametrize("status", [400, 403, 422])
def test_a_rejection_by_admission_only_gets_one_event(status):
    cluster = Cluster(ApiError(status, "not in this namespace"))
    cluster.annotate()
    cluster.annotate()
    assert cluster.events == [
        ("PodAnnotationFailing", "cannot annotate the pod strict/first: not in this namespace")
    ]


@pytest.mark.parametrize(
    ("error", "may_patch"),
    [
        (ApiError(403, "forbidden"), False),
        (ApiError(500, "etcd: permission denied"), True),
        (ApiError(422, "invalid", causes=[{"field": "metadata.uid"}]), True),
    ],
)
def test_any_other_failure_is_raised_after_the_other_pods_are_patched(error, may_patch):
    cluster = Cluster(error, may_patch)
    with pytest.raises(ApiError):
        cluster.annotate()
    assert cluster.patched == ["second"]
    assert cluster.events == []


def test_a_webhook_that_rejects_with_a_server_error_is_no_failure():
    message = 'admission webhook "check.example" denied the request: it crashed'
    cluster = Cluster(ApiError(500, message, server_message=message))
    cluster.annotate()
    assert len(cluster.events) == 1


def test_a_pod_that_has_gone_is_no_failure():
    cluster = Cluster(ApiError(404, "not found"))
    cluster.annotate()
    assert cluster.patched == ["second"]
    assert cluster.events == []
