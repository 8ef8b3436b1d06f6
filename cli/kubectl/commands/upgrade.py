"""`kubectl gpu upgrade`: plans driver upgrades, and shows, pauses and resumes all maintenance."""

import time
from typing import Annotated

import typer

from gpuyard.api.errors import GpuyardError
from gpuyard.api.gpudriver.names import OWNER_PREFIX, DriverStep
from gpuyard.api.json_types import Json
from gpuyard.api.maintenance import MAINTENANCE_ANNOTATION, RETRY_ANNOTATION
from gpuyard.api.timestamps import parse_timestamp, timestamp
from gpuyard.cli.kubectl.shared.cluster import if_allowed, list_required
from gpuyard.cli.kubectl.shared.command import DryRun, command, group
from gpuyard.cli.kubectl.shared.output import CommandResult, Table, format_duration
from gpuyard.cli.kubectl.shared.session import Session
from gpuyard.cli.kubectl.shared.upgrade_preview import preview_upgrade
from gpuyard.domain.node_annotations import readable_maintenance_state
from gpuyard.kube.client import Client
from gpuyard.kube.conditions import conditions_by_type
from gpuyard.kube.kinds import CLUSTER_POLICY, GPU_DRIVER, NODE
from gpuyard.kube.objects import GenericObject

app = group("Plan, watch, pause and resume driver upgrades and other maintenance.")

OptionalPool = Annotated[
    str | None,
    typer.Option(help="Act only on this GPUDriver. The default is all maintenance.", metavar="NAME"),
]


@command(app)
async def plan(
    session: Session,
    pool: Annotated[str, typer.Option(help="The GPUDriver to plan an upgrade of.", metavar="NAME")],
    to: Annotated[
        str | None,
        typer.Option(
            help="The driver version to plan for. The default is the pool's own.", metavar="VERSION"
        ),
    ] = None,
    offline: Annotated[
        bool, typer.Option("--offline", help="Do not ask the registry whether the images exist.")
    ] = False,
) -> CommandResult:
    """List the nodes, pods and images that a driver upgrade would touch."""
    client = await session.client()
    drivers = await list_required(client, GPU_DRIVER)
    (driver,) = _select(drivers, pool)
    others = [other for other in drivers if other is not driver]
    return await preview_upgrade(client, driver, others, to, offline=offline)


@command(app)
async def status(session: Session, pool: OptionalPool = None) -> CommandResult:
    """Show the step that each node is in, and what blocks it."""
    client = await session.client()
    drivers = _select(await list_required(client, GPU_DRIVER), pool)
    nodes = [
        node | {"work": f"{OWNER_PREFIX}{driver['metadata']['name']}"}
        for driver in drivers
        for node in driver.get("status", {}).get("nodes", ())
    ]
    blocked = []
    if not pool:
        nodes += await _nodes_in_other_maintenance(client)
        blocked = await _blocked_work(client)
    summaries = [_summary(driver) for driver in drivers]
    lines = [_summary_line(summary) for summary in summaries]
    unfinished = [node for node in nodes if node["step"] != DriverStep.DONE]
    if not unfinished:
        lines.append("No node is in maintenance.")
    table = Table(
        unfinished,
        {"NODE": "node", "WORK": "work", "STEP": "step", "FOR": _time_in_step, "BLOCKER": "blocker"},
    )
    return CommandResult(
        {"pools": summaries, "nodes": nodes, "blocked": blocked},
        [*lines, *blocked, table],
        any(node["step"] == DriverStep.FAILED for node in nodes),
    )


@command(app)
async def pause(session: Session, pool: OptionalPool = None, dry_run: DryRun = False) -> CommandResult:
    """Keep maintenance from starting on more nodes. Nodes that have already started it carry on."""
    client = await session.client()
    await _set_paused(client, pool, paused=True, dry_run=dry_run)
    line = f"{'would pause' if dry_run else 'paused'} {_scope(pool)}"
    return CommandResult({"pool": pool, "paused": True, "dryRun": dry_run}, [line])


@command(app)
async def resume(session: Session, pool: OptionalPool = None, dry_run: DryRun = False) -> CommandResult:
    """Resume maintenance, and retry the upgrades that have failed."""
    client = await session.client()
    drivers = await _set_paused(client, pool, paused=False, dry_run=dry_run)
    lines = [f"{'would resume' if dry_run else 'resumed'} {_scope(pool)}"]
    if not pool:
        lines += [
            f"the pool {driver['metadata']['name']} is paused by its own spec"
            for driver in drivers
            if _is_paused(driver)
        ]
    return CommandResult({"pool": pool, "paused": False, "dryRun": dry_run}, lines)


async def _set_paused(
    client: Client, pool: str | None, *, paused: bool, dry_run: bool
) -> list[GenericObject]:
    """Set the pool's switch or, with no pool, the policy's. Return the GPUDrivers as they were before."""
    drivers = _select(await list_required(client, GPU_DRIVER), pool)
    policies = [] if pool else await list_required(client, CLUSTER_POLICY)
    if dry_run:
        return drivers
    driver_patch: Json = {}
    if not paused:
        driver_patch["metadata"] = {"annotations": {RETRY_ANNOTATION: str(time.time())}}
    if pool:
        driver_patch["spec"] = {"upgradePolicy": {"paused": paused}}
    if driver_patch:
        for driver in drivers:
            await client.patch(GPU_DRIVER.path(name=driver["metadata"]["name"]), driver_patch)
    for policy in policies:
        await client.patch(
            CLUSTER_POLICY.path(name=policy["metadata"]["name"]), {"spec": {"disruption": {"paused": paused}}}
        )
    return drivers


async def _nodes_in_other_maintenance(client: Client) -> list[Json]:
    """Return the nodes whose work is not a driver's. Only their annotations list them."""
    nodes = []
    for metadata in await client.list_metadata(NODE.path(), {}):
        state = readable_maintenance_state(metadata.get("annotations", {}).get(MAINTENANCE_ANNOTATION))
        if state and state.current and not state.current.owner.startswith(OWNER_PREFIX):
            nodes.append(
                {
                    "node": metadata["name"],
                    "step": state.current.step.value,
                    "since": timestamp(state.current.since),
                    "blocker": state.current.blocker,
                    "work": state.current.owner,
                }
            )
    return nodes


async def _blocked_work(client: Client) -> list[str]:
    """A node on which work cannot start has no annotation yet, so only the policy's condition names it."""
    policies = await if_allowed(list_required(client, CLUSTER_POLICY)) or []
    conditions = [conditions_by_type(policy).get("MaintenanceReady", {}) for policy in policies]
    return [condition["message"] for condition in conditions if condition.get("reason") == "Blocked"]


def _select(drivers: list[GenericObject], name: str | None) -> list[GenericObject]:
    if not name:
        return drivers
    by_name = {driver["metadata"]["name"]: driver for driver in drivers}
    if name not in by_name:
        raise GpuyardError(f"there is no GPUDriver {name}; there are: {', '.join(by_name) or 'none'}")
    return [by_name[name]]


def _is_paused(driver: GenericObject) -> bool:
    return bool(driver["spec"].get("upgradePolicy", {}).get("paused"))


def _summary(driver: GenericObject) -> Json:
    return {
        "pool": driver["metadata"]["name"],
        "version": driver["spec"]["version"],
        "paused": _is_paused(driver),
        "current": driver.get("status", {}).get("current", 0),
        "desired": driver.get("status", {}).get("desired", 0),
    }


def _summary_line(summary: Json) -> str:
    line = "{pool}: {current} of {desired} nodes run {version}".format(**summary)
    return f"{line}, paused" if summary["paused"] else line


def _scope(pool: str | None) -> str:
    return f"the pool {pool}" if pool else "all maintenance"


def _time_in_step(node: Json) -> str:
    if "since" not in node:
        return "-"
    return format_duration(time.time() - parse_timestamp(node["since"]))
