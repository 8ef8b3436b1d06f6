"""`gpuyard runtime` as a process: it is ready while every runtime is as wanted."""

import asyncio
import signal
from collections.abc import Mapping
from functools import partial

from gpuyard.api.errors import GpuyardError
from gpuyard.kube.control_loop import STARTING, ControlLoop
from gpuyard.kubeletplugin.containerruntime.base import ContainerRuntime, DesiredConfig
from gpuyard.kubeletplugin.containerruntime.reconciler import RuntimeReconciler
from gpuyard.runtime import endpoints

_RECHECK_SECONDS = 60
_WAITING_SECONDS = 2


async def run_once(wanted: Mapping[ContainerRuntime, DesiredConfig | None], seconds: float) -> list[str]:
    """Returns how each runtime stands. It stops at the first that fails, but never in the middle of one."""
    notes, stop = list[str](), _stop_event()
    for runtime, settings in wanted.items():
        if stop.is_set():
            raise GpuyardError(f"it was told to stop before it had got to {runtime.name}")
        try:
            notes.append(f"{runtime.name}: {await RuntimeReconciler(runtime, seconds).reconcile(settings)}")
        except (GpuyardError, OSError) as error:
            raise GpuyardError(f"{runtime.name}: {error}") from None
    return notes


def _stop_event() -> asyncio.Event:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


async def run(
    wanted: Mapping[ContainerRuntime, DesiredConfig | None],
    seconds: float,
    address: str | None,
    port: int,
    *,
    may_restart: bool = True,
) -> None:
    notes, turn, stop = dict[str, str](), asyncio.Lock(), _stop_event()

    async def keep(runtime: ContainerRuntime) -> None:
        async with turn:  # One runtime may run on another.
            # A node holds its place in the budget until a check has seen what its Job has done.
            chores[runtime].requeue_after(_RECHECK_SECONDS if may_restart else _WAITING_SECONDS)
            notes.pop(runtime.name, None)
            standing = await RuntimeReconciler(runtime, seconds, may_restart=may_restart).reconcile(
                wanted[runtime]
            )
            notes[runtime.name] = f"{runtime.name}: {standing}"
            chores[runtime].requeue_after(_RECHECK_SECONDS)

    chores = {
        runtime: ControlLoop(runtime.name, partial(keep, runtime), _RECHECK_SECONDS) for runtime in wanted
    }
    pages = {
        "/startupz": lambda: endpoints.probe_response(
            [c.name for c in chores.values() if c.problem == STARTING]
        ),
        "/readyz": lambda: endpoints.probe_response(
            endpoints.failing_loops(chores.values()), list(notes.values())
        ),
    }
    async with endpoints.serve(pages, address, port), asyncio.TaskGroup() as group:
        tasks = [group.create_task(chore.run()) for chore in chores.values()]
        await stop.wait()
        async with turn:
            for task in tasks:
                task.cancel()
