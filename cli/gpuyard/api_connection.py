"""Runs the coroutine of a one-shot command with a connection to the API server."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpuyard.kube.client import Client


def run_with_client(
    kubeconfig: str | None, timeout: float, action: Callable[["Client"], Awaitable[None]]
) -> None:
    import asyncio
    from contextlib import aclosing

    from gpuyard.kube.client import Client

    async def run() -> None:
        async with aclosing(await Client.connect(kubeconfig, timeout)) as client:
            await action(client)

    asyncio.run(run())
