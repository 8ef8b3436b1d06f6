"""`kubectl gpu clear-faults`: asks a GPU's agent to forget its faults, through an annotation."""

from gpuyard.api.errors import GpuyardError
from gpuyard.api.health import CLEAR_FAULTS_ANNOTATION
from gpuyard.cli.kubectl.shared.command import command, group
from gpuyard.cli.kubectl.shared.gpu_target import (
    GpuFlags,
    Timeout,
    gpu_list_result,
    resolve_target,
    wait_for_effect,
)
from gpuyard.cli.kubectl.shared.output import CommandResult
from gpuyard.cli.kubectl.shared.physicalgpus import PhysicalGpu
from gpuyard.cli.kubectl.shared.session import Session
from gpuyard.kube.kinds import PHYSICAL_GPU

app = group()


@command(app, "clear-faults")
async def clear_faults(session: Session, flags: GpuFlags, timeout: Timeout = 30) -> CommandResult:
    """Clear a GPU's faults after it has been repaired, so that it counts as healthy again."""
    resolved = await resolve_target(session, flags)
    if not resolved.gpus:
        raise GpuyardError("no node has that GPU")
    cleared = []
    for physical in resolved.gpus:
        faults = physical.status.get("faults", [])
        if not faults:
            session.report(f"{physical} has no fault that a command can clear")
            continue
        if not flags.dry_run:
            await _clear(session, physical, {fault["id"] for fault in faults}, timeout)
        for fault in faults:
            session.report(
                f"{'would clear' if flags.dry_run else 'cleared'} on {physical}: {fault['message']}"
            )
            cleared.append(physical.identity() | fault)
    return gpu_list_result("cleared", cleared, dry_run=flags.dry_run)


async def _clear(session: Session, physical: PhysicalGpu, fault_ids: set[str], seconds: float) -> None:
    client = await session.client()
    path = PHYSICAL_GPU.path(name=physical.name)
    annotations = {CLEAR_FAULTS_ANNOTATION: ",".join(sorted(fault_ids))}
    await client.patch(path, {"metadata": {"annotations": annotations}})

    async def find_blocker() -> str | None:
        remaining = (await client.get(path))["status"].get("faults", [])
        if any(fault["id"] in fault_ids for fault in remaining):
            return f"the agent on {physical.node} has not cleared the faults yet"
        return None

    if seconds:
        await wait_for_effect(session, find_blocker, seconds)
