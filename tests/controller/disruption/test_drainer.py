"""The one rule for which pods are evicted."""

import asyncio
from types import SimpleNamespace

import pytest

from gpuyard.cli.kubectl.shared.drain_blockers import describe_blockers
from gpuyard.controller.disruption.budget import Cause
from gpuyard.controller.disruption.drainer import Drainer, DrainOptions
from gpuyard.kube.consumers import GpuConsumer
from gpuyard.kube.errors import ApiError
from gpuyard.kube.pods import eviction_blocker, missing_eviction_settings
from tests.controller.maintenance.fake_cluster import OWNED, FakeContext, pod

ON_DISK = {"emptyDir": {"sizeLimit": "1Gi"}}
IN_MEMORY = {"emptyDir": {"medium": "Memory"}}


@pytest.mark.parametrize(
    ("body", "needs"),
    [
        (pod("a", **OWNED), []),
        (pod("a", IN_MEMORY, {"emptyDir": {"medium": "HugePages-2Mi"}}, {"secret": {}}, **OWNED), []),
        (pod("a", IN_MEMORY, ON_DISK, **OWNED), ["deleteEmptyDir"]),
        (pod("a", {"emptyDir": {"medium": ""}}, **OWNED), ["deleteEmptyDir"]),
        (pod("a", ownerReferences=[{"kind": "ConfigMap"}]), ["force"]),
        (pod("a", {"emptyDir": {}}), ["force", "deleteEmptyDir"]),
    ],
)
def test_a_pod_blocks_until_each_setting_that_it_needs_is_on(body, needs):
    assert missing_eviction_settings(body, force=False, delete_empty_dir=False) == needs
    for force in (False, True):
        for delete in (False, True):
            allowed = (force or "force" not in needs) and (delete or "deleteEmptyDir" not in needs)
            assert (eviction_blocker(body, force=force, delete_empty_dir=delete) is None) is allowed


def test_no_setting_allows_a_static_pod():
    static = pod("a", annotations={"kubernetes.io/config.mirror": "1"})
    assert "static pod" in eviction_blocker(static, force=True, delete_empty_dir=True)


def test_the_plugin_names_each_flag_with_its_pods():
    assert describe_blockers({"a/ending": []}) is None
    assert describe_blockers({"a/both": ["force", "deleteEmptyDir"], "a/bare": ["force"]}) == (
        "cannot evict pods that no controller would replace (give --force to allow it): a/bare, a/both; "
        "cannot evict pods that would lose an emptyDir on disk (give --delete-emptydir-data to allow it): "
        "a/both"
    )


@pytest.mark.parametrize(
    ("error", "blocker"),
    [
        (ApiError(429, "POST got 429", server_message="the budget needs 1 pod"), "the budget needs 1 pod"),
        (ApiError(None, "POST took too long"), "the API server did not answer the eviction"),
        (ApiError(404, "POST got 404"), None),
        (ApiError(409, "POST got 409"), None),
    ],
)
def test_a_refused_eviction_blocks_unless_the_pod_has_gone(error, blocker):
    async def refuse(*_, **__):
        raise error

    context = FakeContext()
    context.api.create = refuse
    drainer = Drainer(context)
    consumer = GpuConsumer("default/a", pod=pod("a", **OWNED))
    (eviction,) = asyncio.run(drainer.drain("node", [consumer], Cause.DRAIN, DrainOptions()))
    assert eviction.blocker == blocker
    assert not drainer.evictions


def pod_warnings(cause, *, error=None, dry_run=False):
    """Drain one pod of a faulty GPU twice, and return the Warnings by their keys."""

    async def evict(*_, **__):
        if error:
            raise error

    warnings = {}
    context = FakeContext()
    context.api.create = evict
    context.events.queue_warning_once = lambda *event: warnings.setdefault(event[-1], event[:-1])
    faults = [SimpleNamespace(message="Xid 48")]
    context.gpus += [
        SimpleNamespace(node=node, gpu=SimpleNamespace(address=address), reported_faults=faults)
        for node, address in (("node", "18:00.0"), ("node", "19:00.0"), ("other", "18:00.0"))
    ]
    consumer = GpuConsumer("default/a", pod=pod("a", **OWNED), pci_addresses=frozenset({"18:00.0"}))
    for _ in range(2):
        asyncio.run(Drainer(context).drain("node", [consumer], cause, DrainOptions(), dry_run=dry_run))
    return list(warnings.values())


@pytest.mark.parametrize("cause", Cause)
def test_an_evicted_pod_is_told_once_why_and_from_which_gpu(cause):
    ((reason, message, subject),) = pod_warnings(cause)
    assert reason == "GPUEvicted"
    assert message.startswith("gpuyard evicted the pod from GPU 18:00.0 of node, because ")
    assert message.count("has a fault: Xid 48") == 1
    assert (subject["namespace"], subject["name"], subject["uid"]) == (
        "default",
        "a",
        pod("a")["metadata"]["uid"],
    )


def test_a_pod_that_stays_is_told_nothing():
    assert pod_warnings(Cause.DRAIN, dry_run=True) == []
    assert pod_warnings(Cause.DRAIN, error=ApiError(429, "POST got 429")) == []
