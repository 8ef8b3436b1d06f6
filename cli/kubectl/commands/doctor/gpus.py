"""The checks of the GPUs: whether they are in service, and whether their nodes passed the last validation."""

from collections.abc import AsyncIterator, Collection, Iterator, Sequence

from gpuyard.api.physicalgpu.names import ManagementState
from gpuyard.cli.kubectl.commands.doctor.findings import Finding, Result
from gpuyard.cli.kubectl.shared.cluster import node_statuses
from gpuyard.cli.kubectl.shared.output import counted, join_names
from gpuyard.cli.kubectl.shared.physicalgpus import PhysicalGpuRow, list_gpu_rows_or_none
from gpuyard.cli.kubectl.shared.validations import list_failed_validations
from gpuyard.kube.client import Client

_MAX_CAUSES = 5


async def check_gpus(client: Client, selector: str | None) -> AsyncIterator[Finding]:
    rows = await list_gpu_rows_or_none(client)
    if not rows:
        return
    nodes = await node_statuses(client, selector)
    rows = [row for row in rows if row.node in nodes]
    if not rows:
        return
    unready_nodes = {name for name, status in nodes.items() if "Ready" not in status}
    for finding in _check_in_service(rows, unready_nodes):
        yield finding
    if failures := await list_failed_validations(client, selector):
        first = min(failures)
        message = f"the last validation of {join_names(failures)} failed; on {first}, {failures[first][0]}"
        yield Finding("validation", Result.FAILED, message, f"Fix that, and run: kubectl gpu smoke {first}")


def _check_in_service(rows: Sequence[PhysicalGpuRow], unready_nodes: Collection[str]) -> Iterator[Finding]:
    # gpuyard does not advertise an excluded GPU. On a node in the mode `none`, all are excluded.
    managed = [row for row in rows if row.management_state != ManagementState.EXCLUDED]
    nodes_by_cause: dict[str, list[str]] = {}
    usable = 0
    for row in managed:
        if row.node in unready_nodes:
            nodes_by_cause.setdefault("the node is not ready", []).append(row.node)
        elif row.out_of_service_reason:
            nodes_by_cause.setdefault(row.short_message or row.out_of_service_reason, []).append(row.node)
        else:
            usable += 1
    result = Result.WARNING if usable else Result.FAILED
    most_frequent_first = sorted(nodes_by_cause, key=lambda cause: (-len(nodes_by_cause[cause]), cause))
    for cause in most_frequent_first[:_MAX_CAUSES]:
        nodes = nodes_by_cause[cause]
        message = f"{counted(len(nodes), 'GPU')} on {join_names(nodes)} cannot be used: {cause}"
        yield Finding("gpus", result, message, f"kubectl gpu node {min(nodes)}")
    if usable:
        yield Finding("gpus", Result.OK, f"in service: {usable:,} of {counted(len(managed), 'GPU')}")
