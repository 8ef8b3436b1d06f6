"""`kubectl gpu cordon`: creates a GPUCordon, which keeps new pods off a GPU."""

from gpuyard.api.gpucordon.names import CORDONED
from gpuyard.cli.kubectl.shared.command import command, group
from gpuyard.cli.kubectl.shared.cordons import CordonRequest
from gpuyard.cli.kubectl.shared.gpu_target import GpuFlags, Timeout, resolve_target
from gpuyard.cli.kubectl.shared.output import CommandResult
from gpuyard.cli.kubectl.shared.session import Session

app = group()


@command(app)
async def cordon(session: Session, flags: GpuFlags, timeout: Timeout = 30) -> CommandResult:
    """Keep new pods off a GPU. Pods that already use it keep running."""
    resolved = await resolve_target(session, flags)
    if not resolved.gpus:
        session.warn("no node has that GPU now; it is cordoned wherever it appears")
    request = CordonRequest(session, flags, resolved)
    if flags.dry_run:
        for physical in resolved.gpus:
            session.report(f"would cordon {physical}")
    else:
        await request.write({})
        await request.wait_for(CORDONED, timeout)
    return request.result()
