"""`gpuyard runtime` as a process: it is ready while every runtime is as wanted."""

import asyncio
import signal
from collections.abc import Mapping
from functools import partial

from gpuyard.daemon import endpoints
from gpuyard.daemon.chore import Chore
from gpuyard.kubeletplugin.runtimes.configurer import Configurer
from gpuyard.kubeletplugin.runtimes.kinds import Runtime, Wanted

_RECHECK_SECONDS = 60


async def run(
    wanted: Mapping[Runtime, Wanted | None], seconds: float, address: str | None, port: int
) -> None:
    notes, turn, stop = dict[str, str](), asyncio.Lock(), asyncio.Event()

    async def keep(runtime: Runtime) -> None:
        async with turn:  # One runtime may run on another.
            chores[runtime].rest(_RECHECK_SECONDS)
            notes.pop(runtime.name, None)
            notes[runtime.name] = (
                f"{runtime.name}: {await Configurer(runtime, seconds).converge(wanted[runtime])}"
            )

    chores = {runtime: Chore(runtime.name, partial(keep, runtime), _RECHECK_SECONDS) for runtime in wanted}
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    pages = {"/readyz": lambda: endpoints.verdict(endpoints.failing(chores.values()), list(notes.values()))}
    async with endpoints.serve(pages, address, port), asyncio.TaskGroup() as group:
        tasks = [group.create_task(chore.run()) for chore in chores.values()]
        await stop.wait()
        async with turn:
            for task in tasks:
                task.cancel()
