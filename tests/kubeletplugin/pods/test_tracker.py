"""What the pod tracker shows in the agent's probe, which any pod can read."""

import asyncio
from types import SimpleNamespace

from gpuyard.domain.agent_config import AgentConfig
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kube.errors import ApiError
from gpuyard.kubeletplugin.allocations import KubeletUsage, PodDevice, PodInfo
from gpuyard.kubeletplugin.pods import tracker
from gpuyard.kubeletplugin.state import StateStore


def test_the_probe_does_not_name_the_pod_that_cannot_be_annotated(monkeypatch):
    async def list_pods():
        return {"vision/train": PodInfo()}

    async def patch(path, body):
        raise ApiError(500, f"PATCH {path} got 500")

    monkeypatch.setattr(tracker, "pod_lister", lambda *_: list_pods)
    monkeypatch.setattr(tracker, "kubelet_access", lambda _: None)
    monkeypatch.setattr(tracker, "devices_annotations", lambda *_: {"vision/train": "{}"})

    async def fail_once():
        config = AgentConfig(["nvidia"], max_annotation_failures=1)
        store = StateStore("node", config)
        usage = KubeletUsage(frozenset({PodDevice("vision/train", "nvidia.com/gpu", "0")}))
        store.update(is_leader=True, gpus={"nvidia": [object()], "intel": []}, usage=usage)
        pod_tracker = tracker.PodTracker(
            SimpleNamespace(config=config, inventory=SimpleNamespace(pod_interval=1)),
            store,
            SimpleNamespace(timeout=1, patch=patch),
            SimpleNamespace(warning=lambda *_: None),
            SimpleNamespace(loop=ControlLoop("kubelet", None, None)),
            None,
        )
        task = asyncio.create_task(pod_tracker.loop.run())
        await pod_tracker.loop.run_and_wait()
        task.cancel()
        return pod_tracker

    pod_tracker = asyncio.run(fail_once())
    assert "/vision/" in pod_tracker.loop.problem
    assert pod_tracker.problem() == "pod annotations: it is failing, and the log has the cause"
