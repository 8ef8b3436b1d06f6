"""`kubectl gpu drain`: creates a GPUCordon that also has the controller evict the GPU's pods."""

from collections.abc import Sequence
from typing import Annotated

import typer

from gpuyard.api import history
from gpuyard.api.errors import GpuyardError
from gpuyard.api.gpucordon.names import DRAINED
from gpuyard.api.physicalgpu.names import ConditionType
from gpuyard.cli.kubectl.shared.command import command, group
from gpuyard.cli.kubectl.shared.cordons import CordonRequest
from gpuyard.cli.kubectl.shared.drain_blockers import blocker_messages
from gpuyard.cli.kubectl.shared.gpu_target import GpuFlags, Timeout, resolve_target
from gpuyard.cli.kubectl.shared.output import CommandResult
from gpuyard.cli.kubectl.shared.physicalgpus import PhysicalGpu
from gpuyard.cli.kubectl.shared.session import Session
from gpuyard.kube.conditions import is_condition_true
from gpuyard.kube.kinds import POD, is_terminating
from gpuyard.kube.objects import Pod
from gpuyard.kube.pods import DELETE_EMPTY_DIR, FORCE, missing_eviction_settings

app = group()


@command(app, queries_controller=True)
async def drain(
    session: Session,
    flags: GpuFlags,
    force: Annotated[
        bool, typer.Option("--force", help="Also evict pods that no controller would replace.")
    ] = False,
    delete_empty_dir: Annotated[
        bool, typer.Option("--delete-emptydir-data", help="Also evict pods that have an emptyDir on disk.")
    ] = False,
    timeout: Timeout = 600,
) -> CommandResult:
    """Cordon a GPU and evict the pods that use it. The node's other pods keep running."""
    resolved = await resolve_target(session, flags)
    if not resolved.gpus:  # Otherwise a script would go on after a typo, as if the GPU had been drained.
        raise GpuyardError(
            "no node has that GPU, so there is nothing to drain; to block an absent GPU, use `cordon`"
        )
    request = CordonRequest(session, flags, resolved)
    if flags.dry_run:
        await _preview(session, resolved.gpus, force=force, delete_empty_dir=delete_empty_dir)
    else:
        # Both settings are always written, which withdraws one that an earlier drain had allowed.
        await request.write({"drain": True, FORCE: force, DELETE_EMPTY_DIR: delete_empty_dir})
        await request.wait_for(DRAINED, timeout)
    return request.result()


async def _preview(
    session: Session, gpus: Sequence[PhysicalGpu], *, force: bool, delete_empty_dir: bool
) -> None:
    """Say what the drain would do, and warn of the pods that would block it."""
    in_use = [physical for physical in gpus if is_condition_true(physical.body, ConditionType.IN_USE)]
    for physical in gpus:
        eviction = ", and evict its pods" if physical in in_use else ""
        session.report(f"would cordon {physical}{eviction}")
    pods: dict[str, Pod] = {}
    try:
        for physical in in_use:
            pods |= await _running_pods(session, physical)
    except GpuyardError as error:
        session.warn(f"the pods that would block the drain cannot be named: {error}")
        return
    missing_settings = {
        name: missing_eviction_settings(pod, force=force, delete_empty_dir=delete_empty_dir)
        for name, pod in pods.items()
    }
    for message in blocker_messages(missing_settings):
        session.warn(message)


async def _running_pods(session: Session, physical: PhysicalGpu) -> dict[str, Pod]:
    """Return the GPU's pods by `namespace/name`. The controller knows those of device plugins too."""
    client = await session.client()
    pods = {}
    for allocation in (await session.query_controller(history.HOLDS_PATH, node=physical.node))["holds"]:
        if allocation["slot"] != physical.gpu.address:
            continue
        namespace, _, name = allocation["pod"].partition("/")
        pod = await client.get_or_none(POD.path(namespace, name))
        if pod and not is_terminating(pod):
            pods[allocation["pod"]] = pod
    return pods
