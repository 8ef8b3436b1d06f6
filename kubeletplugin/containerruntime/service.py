"""The process of `gpuyard runtime`. It is ready while every runtime has its desired configuration."""

import asyncio
import signal
from collections.abc import Collection, Mapping
from functools import partial

from gpuyard.api.errors import GpuyardError
from gpuyard.kube.control_loop import STARTING, ControlLoop
from gpuyard.kubeletplugin.containerruntime.base import ContainerRuntime, DesiredConfig
from gpuyard.kubeletplugin.containerruntime.containerd import Containerd
from gpuyard.kubeletplugin.containerruntime.crio import Crio, CrioHook
from gpuyard.kubeletplugin.containerruntime.docker import Docker
from gpuyard.kubeletplugin.containerruntime.reconciler import RuntimeReconciler
from gpuyard.runtime import endpoints
from gpuyard.vendors.hardware.host import Host

RUNTIME_TYPES = (Containerd, Crio, Docker)

Targets = Mapping[ContainerRuntime, DesiredConfig | None]
"""Each runtime with its desired configuration, or with None if our edits of it are to be undone."""

_RECHECK_SECONDS = 60
_RECHECK_SECONDS_WHILE_WAITING = 2


def build_targets(
    host: Host,
    names: Collection[str],
    desired: DesiredConfig,
    *,
    config_files: Mapping[str, str],
    sockets: Mapping[str, str],
) -> Targets:
    """The runtimes in `names` get `desired`, and all others are restored."""
    targets: dict[ContainerRuntime, DesiredConfig | None] = {}
    for runtime_type in RUNTIME_TYPES:
        name = runtime_type.name
        runtime = runtime_type(host, config_files.get(name), sockets.get(name))
        targets[runtime] = desired if name in names else None
    targets[CrioHook(host, None, sockets.get(Crio.name))] = desired if Crio.name in names else None
    return targets


async def run_once(targets: Targets, reload_timeout: float) -> list[str]:
    """Reconcile each runtime, and return a line about each. The first failure ends the run.

    A signal ends the run too, but never in the middle of one runtime's edit.
    """
    stop = _stop_on_signal()
    lines = []
    for runtime, desired in targets.items():
        if stop.is_set():
            raise GpuyardError(f"stopped by a signal before {runtime.name} was reconciled")
        try:
            status = await RuntimeReconciler(runtime, reload_timeout).reconcile(desired)
        except (GpuyardError, OSError) as error:
            raise GpuyardError(f"{runtime.name}: {error}") from None
        lines.append(f"{runtime.name}: {status}")
    return lines


async def run(
    targets: Targets, reload_timeout: float, address: str | None, port: int, *, may_restart: bool = True
) -> None:
    """Keep reconciling the runtimes, and serve the probes, until a signal arrives."""
    stop = _stop_on_signal()
    status_lines: dict[str, str] = {}
    # Only one runtime is reconciled at a time, because one may run on another, as Docker does on containerd.
    one_at_a_time = asyncio.Lock()

    async def reconcile(runtime: ContainerRuntime) -> None:
        async with one_at_a_time:
            # If this check fails, the next comes soon: the node counts against the disruption budget until a
            # check has seen what the Job has done.
            loops[runtime].requeue_after(_RECHECK_SECONDS if may_restart else _RECHECK_SECONDS_WHILE_WAITING)
            status_lines.pop(runtime.name, None)
            reconciler = RuntimeReconciler(runtime, reload_timeout, may_restart=may_restart)
            status = await reconciler.reconcile(targets[runtime])
            status_lines[runtime.name] = f"{runtime.name}: {status}"
            loops[runtime].requeue_after(_RECHECK_SECONDS)

    loops = {
        runtime: ControlLoop(runtime.name, partial(reconcile, runtime), _RECHECK_SECONDS)
        for runtime in targets
    }
    probes = {
        "/startupz": lambda: endpoints.probe_response(
            [loop.name for loop in loops.values() if loop.problem == STARTING]
        ),
        "/readyz": lambda: endpoints.probe_response(
            endpoints.failing_loops(loops.values()), list(status_lines.values())
        ),
    }
    async with endpoints.serve(probes, address, port), asyncio.TaskGroup() as group:
        tasks = [group.create_task(loop.run()) for loop in loops.values()]
        await stop.wait()
        async with one_at_a_time:  # An edit that is under way finishes first.
            for task in tasks:
                task.cancel()


def _stop_on_signal() -> asyncio.Event:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop
