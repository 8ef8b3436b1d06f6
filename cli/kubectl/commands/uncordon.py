"""`kubectl gpu uncordon`: deletes a GPU's GPUCordons."""

from typing import Annotated

import typer

from gpuyard.api.errors import GpuyardError
from gpuyard.api.physicalgpu.names import ConditionType
from gpuyard.cli.kubectl.shared.command import command, group
from gpuyard.cli.kubectl.shared.gpu_target import GpuFlags, resolve_target
from gpuyard.cli.kubectl.shared.output import CommandResult, Table
from gpuyard.cli.kubectl.shared.session import Session
from gpuyard.kube.conditions import conditions_by_type
from gpuyard.kube.kinds import GPU_CORDON

app = group()


@command(app)
async def uncordon(
    session: Session,
    flags: GpuFlags,
    timeout: Annotated[
        float,
        typer.Option(
            help="This has no effect. It is accepted so that a cordon's command line can be reused.",
            metavar="SECONDS",
            min=0,
        ),
    ] = 0,
) -> CommandResult:
    """Let new pods use a GPU again, by deleting every cordon that names its serial, UUID or PCI slot."""
    resolved = await resolve_target(session, flags)
    targets = {resolved.target}
    for physical in resolved.gpus:
        targets.update(physical.cordon_targets)
    cordons = [cordon for cordon in resolved.all_cordons if cordon.target in targets]
    if not (cordons or resolved.gpus):
        raise GpuyardError("neither a node nor a cordon has that GPU")
    if not cordons:
        session.report("the GPU was not cordoned")

    for hold in (cordon for cordon in cordons if cordon.remediation):
        session.warn(
            "a remediation holds the GPU until it has passed validation; to end that, "
            f"run `kubectl gpu remediation release {hold.remediation}`"
        )
    cordons = [cordon for cordon in cordons if not cordon.remediation]

    client = await session.client()
    for cordon in cordons:
        if not flags.dry_run:
            await client.delete(GPU_CORDON.path(name=cordon.name), {})
        verb = "would delete" if flags.dry_run else "deleted"
        session.report(f"{verb} gpucordon/{cordon.name} ({cordon.reason})")
    for physical in resolved.gpus:
        healthy = conditions_by_type(physical.body).get(ConditionType.HEALTHY, {})
        if healthy.get("status") == "False":
            session.warn(f"{physical} stays out of service: {healthy['message']}")

    deleted = [cordon.name for cordon in cordons]
    table = Table(deleted, {"DELETED": str}, shown=False)
    return CommandResult({"deleted": deleted, "dryRun": flags.dry_run}, [table])
