"""How a reloaded Docker is confirmed, against a stand-in for its API on a Unix socket."""

import asyncio

import pytest
from aiohttp import web

from gpuyard.api.errors import GpuyardError
from gpuyard.kubeletplugin.containerruntime.base import ConfigNotLoaded, DesiredConfig
from gpuyard.kubeletplugin.containerruntime.docker import Docker
from gpuyard.vendors.hardware.host import Host

DESIRED = DesiredConfig({"nvidia": "/toolkit/nvidia-container-runtime"})


@pytest.fixture
def docker(tmp_path_factory):
    root = tmp_path_factory.mktemp("docker")  # A socket's path must be short.
    (root / "sys").mkdir()
    return Docker(Host(root), socket="/docker.sock")


async def confirm_with_runtimes(docker, *runtimes):
    async def info(request):
        return web.json_response({"Runtimes": {name: {} for name in runtimes}})

    app = web.Application()
    app.router.add_get("/info", info)
    runner = web.AppRunner(app)
    await runner.setup()
    try:
        await web.UnixSite(runner, str(docker.socket)).start()
        return await docker.confirm_running(DESIRED)
    finally:
        await runner.cleanup()


def test_a_docker_that_has_the_handler_is_confirmed(docker):
    assert asyncio.run(confirm_with_runtimes(docker, "runc", "nvidia")) is None


def test_a_docker_that_lacks_the_handler_has_not_loaded_its_config(docker):
    with pytest.raises(ConfigNotLoaded):
        asyncio.run(confirm_with_runtimes(docker, "runc"))


def test_a_docker_that_is_down_does_not_answer(docker):
    with pytest.raises(GpuyardError, match="Docker does not answer"):
        asyncio.run(docker.confirm_running(DESIRED))
