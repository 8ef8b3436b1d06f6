"""`kubectl gpu drain`: creates a GPUCordon that also has the controller evict the GPU's pods."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

import typer

from gpuyard.api.errors import GpuyardError
from gpuyard.api.gpucordon.names import DRAINED
from gpuyard.api.json_types import Json
from gpuyard.api.physicalgpu.names import ConditionType
from gpuyard.cli.kubectl.shared.command import command, group
from gpuyard.cli.kubectl.shared.cordons import CordonRequest
from gpuyard.cli.kubectl.shared.drain_blockers import blocker_messages
from gpuyard.cli.kubectl.shared.drain_forecast import Outcome, forecast
from gpuyard.cli.kubectl.shared.gpu_target import GpuFlags, Timeout, resolve_target
from gpuyard.cli.kubectl.shared.output import CommandResult
from gpuyard.cli.kubectl.shared.physicalgpus import PhysicalGpu
from gpuyard.cli.kubectl.shared.session import Session
from gpuyard.kube.conditions import is_condition_true
from gpuyard.kube.pods import DELETE_EMPTY_DIR, FORCE

app = group()

_FORECASTS = {
    Outcome.EVICTED: "would evict",
    Outcome.BLOCKS: "would be blocked by",
    Outcome.SPARED: "would leave",
}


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
        pods = await _preview(session, resolved.gpus, force=force, delete_empty_dir=delete_empty_dir)
        result = request.result()
        return replace(result, data={**result.data, "pods": pods})
    # Both settings are always written, which withdraws one that an earlier drain had allowed.
    await request.write({"drain": True, FORCE: force, DELETE_EMPTY_DIR: delete_empty_dir})
    await request.wait_for(DRAINED, timeout)
    return request.result()


async def _preview(
    session: Session, gpus: Sequence[PhysicalGpu], *, force: bool, delete_empty_dir: bool
) -> list[Json] | None:
    """Say what the drain would do. Return an entry for each pod, or None if the pods cannot be named."""
    in_use = [physical for physical in gpus if is_condition_true(physical.body, ConditionType.IN_USE)]
    for physical in gpus:
        eviction = ", and evict its pods" if physical in in_use else ""
        session.report(f"would cordon {physical}{eviction}")
    try:
        entries = await forecast(session, in_use, force=force, delete_empty_dir=delete_empty_dir)
    except GpuyardError as error:
        session.warn(f"the pods that would block the drain cannot be named: {error}")
        return None
    for entry in entries:
        why = f": {entry['why']}" if entry["why"] else ""
        session.report(f"{_FORECASTS[entry['outcome']]} {entry['pod']}{why}")
    for message in blocker_messages({entry["pod"]: entry["needs"] for entry in entries}):
        session.warn(message)
    return entries
