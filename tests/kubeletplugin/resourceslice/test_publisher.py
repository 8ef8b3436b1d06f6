"""The publisher of ResourceSlices, in the new agent of an update, on a cluster that lacks DRA."""

import asyncio
from http import HTTPStatus
from types import SimpleNamespace

import pytest

from gpuyard.api.modes import Mode
from gpuyard.domain.agent_config import AgentConfig
from gpuyard.kube.client import Client
from gpuyard.kube.control_loop import cancel_and_wait
from gpuyard.kube.errors import ApiError
from gpuyard.kubeletplugin.resourceslice.publisher import SlicePublisher
from gpuyard.kubeletplugin.state import StateStore


class ServerWithoutDra:
    timeout = 1
    list_or_none = Client.list_or_none

    async def serves(self, *_):
        return False

    def list_pages(self, *_):
        return self

    def __aiter__(self):
        return self

    async def __anext__(self):
        raise ApiError(HTTPStatus.NOT_FOUND, "it was not found")


@pytest.mark.parametrize(("mode", "is_ready"), [(Mode.DRA, False), (Mode.DP, True), (Mode.NONE, True)])
def test_an_agent_that_does_not_lead_yet_is_ready_only_if_its_mode_needs_no_dra(mode, is_ready):
    async def problems():
        store = StateStore("node", AgentConfig())
        publisher = SlicePublisher(store, ServerWithoutDra(), (), SimpleNamespace(view=lambda _: None))
        store.update(mode=mode)
        loops = (publisher.watch_loop, publisher.loop)
        tasks = [asyncio.create_task(loop.run()) for loop in loops]
        for loop in loops:
            await loop.run_and_wait()
        await cancel_and_wait(tasks)
        return [loop.problem for loop in loops if loop.problem]

    expected = "the cluster does not serve /apis/resource.k8s.io/v1; use the mode dp, or turn DRA on"
    assert asyncio.run(problems()) == ([] if is_ready else [expected])
