"""`kubectl gpu status`: one line about the fleet, and then only the GPUs and nodes that need attention."""

import asyncio
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

from gpuyard.allocator.device import CORDONED, TAINTED, Device
from gpuyard.allocator.taint_rules import FORBIDDEN_NOTE
from gpuyard.api.json_types import Json
from gpuyard.api.physicalgpu.names import ConditionType, ManagementState, Phase
from gpuyard.cli.kubectl.shared.cluster import list_required, node_statuses
from gpuyard.cli.kubectl.shared.command import Selector, command, group
from gpuyard.cli.kubectl.shared.output import Cell, CommandResult, RedText, Table, counted, join_names
from gpuyard.cli.kubectl.shared.physicalgpus import PhysicalGpuRow, fetch_gpus, list_gpu_rows
from gpuyard.cli.kubectl.shared.session import Session
from gpuyard.cli.kubectl.shared.validations import list_failed_validations
from gpuyard.domain.validation_stages import ValidationStage
from gpuyard.kube.client import Client
from gpuyard.kube.conditions import conditions_by_type
from gpuyard.kube.kinds import CLUSTER_POLICY
from gpuyard.kube.objects import GenericObject
from gpuyard.kube.taint_rules import TaintRuleListing, list_taint_rules

app = group()

_READY = "ready"
_PASSTHROUGH = "passthrough"
_UNREACHABLE = "unreachable"
_UNVALIDATED = "unvalidated"
_NORMAL_STATES = (_READY, _PASSTHROUGH, "excluded")
# These get one row for the whole node, and not one for each GPU.
_NODE_WIDE_STATES = (_UNREACHABLE, _UNVALIDATED)
_PROBLEM_STATES = ("failed", "lost", *_NODE_WIDE_STATES)
_COLUMNS: dict[str, Cell] = {
    "NODE": "node",
    "SLOT": "slot",
    "SERIAL": "serial",
    "UUID": "uuid",
    "MODEL": "model",
    "STATE": lambda entry: RedText(entry["state"]) if entry["state"] in _PROBLEM_STATES else entry["state"],
    "WHY": "why",
}


@command(app)
async def status(session: Session, selector: Selector = None) -> CommandResult:
    """Summarize the fleet in one line, and list only the GPUs and nodes that need attention.

    The exit code is 3 if a GPU has failed, a node is unreachable or failed its validation, or the
    ClusterPolicy reports a problem.
    """
    client = await session.client()
    all_rows, nodes, policies, taint_rules, failed_validations = await asyncio.gather(
        list_gpu_rows(client),
        node_statuses(client, selector),
        list_required(client, CLUSTER_POLICY),
        list_taint_rules(client),
        list_failed_validations(client, selector),
    )
    rows = [row for row in all_rows if row.node in nodes]
    gpus_per_node = Counter(row.node for row in rows)
    taint_reasons, caveats = await _explain_taint_rules(client, rows, taint_rules)
    states = {
        row.name: _state(row, nodes[row.node], failed_validations.get(row.node, ()), taint_reasons)
        for row in rows
    }

    exceptions = await _gpu_exceptions(client, rows, states, taint_reasons)
    for node, gpu_count in gpus_per_node.items():
        exceptions += _node_exceptions(node, nodes[node], gpu_count, failed_validations.get(node, ()))
    exceptions.sort(
        key=lambda entry: (entry["state"] not in _PROBLEM_STATES, entry["node"], entry.get("slot", ""))
    )

    counts = Counter(states.values())
    in_use = sum(row.in_use for row in rows)
    problems = list(_policy_problems(policies))
    data = {
        "nodes": len(gpus_per_node),
        "gpus": len(rows),
        "states": counts,
        "inUse": in_use,
        "exceptions": exceptions,
        "problems": problems,
        "caveats": caveats,
    }
    summary = _summary_line(len(gpus_per_node), counts, in_use)
    table = Table(exceptions, _COLUMNS, wide_only=("UUID", "MODEL"))
    found_problem = bool(problems) or any(entry["state"] in _PROBLEM_STATES for entry in exceptions)
    return CommandResult(data, [summary, *problems, table, *caveats], found_problem)


def _summary_line(node_count: int, counts: Counter[str], in_use: int) -> str:
    line = f"{counted(node_count, 'node')}; {counted(counts.total(), 'GPU')}"
    if not counts:
        return line
    ready_first = sorted(counts, key=lambda state: (state != _READY, state))
    breakdown = ", ".join(f"{counts[state]:,} {state}" for state in ready_first)
    return f"{line}: {breakdown}; {in_use:,} in use"


def _state(
    row: PhysicalGpuRow,
    node_status: Collection[str],
    failed_stages: Sequence[ValidationStage],
    tainted_names: Collection[str],
) -> str:
    if "Ready" not in node_status:
        return _UNREACHABLE
    state = (row.phase or Phase.PENDING).lower()
    if row.phase in (Phase.FAILED, Phase.LOST):
        return state
    if row.cordoned:
        return CORDONED
    if row.management_state in (ManagementState.ORPHANED, ManagementState.EXCLUDED):
        return row.management_state.lower()
    if state in (_READY, _PASSTHROUGH) and row.name in tainted_names:
        return TAINTED
    if state == _READY and any(stage.vendor.lower() == row.vendor.lower() for stage in failed_stages):
        return _UNVALIDATED
    return state


async def _gpu_exceptions(
    client: Client,
    rows: Sequence[PhysicalGpuRow],
    states: Mapping[str, str],
    taint_reasons: Mapping[str, str],
) -> list[Json]:
    rows = [row for row in rows if states[row.name] not in (*_NORMAL_STATES, *_NODE_WIDE_STATES)]
    reasons = {row.name: taint_reasons[row.name] for row in rows if states[row.name] == TAINTED}
    # A table row lacks the cordon's reason, so these few objects are fetched whole.
    for physical in await fetch_gpus(client, [row for row in rows if states[row.name] == CORDONED]):
        condition = conditions_by_type(physical.body).get(ConditionType.CORDONED, {})
        reasons[physical.name] = condition.get("message", "")
    exceptions = []
    for row in rows:
        why = reasons.get(row.name) or row.short_message
        if row.cordoned and states[row.name] != CORDONED:
            why += " (cordoned)"
        exceptions.append(
            {
                "node": row.node,
                "slot": row.slot,
                "serial": row.serial,
                "uuid": row.uuid,
                "model": row.model,
                "state": states[row.name],
                "why": why,
            }
        )
    return exceptions


def _node_exceptions(
    node: str, node_status: Collection[str], gpu_count: int, failed_stages: Sequence[ValidationStage]
) -> Iterator[Json]:
    if "Ready" not in node_status:
        why = f"the node is not ready, so the state of its {counted(gpu_count, 'GPU')} is out of date"
        yield {"node": node, "state": _UNREACHABLE, "why": why}
    elif "SchedulingDisabled" in node_status:
        why = "the node is cordoned, by hand or for maintenance"
        yield {"node": node, "state": "unschedulable", "why": why}
    if failed_stages:
        yield {"node": node, "state": _UNVALIDATED, "why": f"its last validation: {failed_stages[0]}"}


async def _explain_taint_rules(
    client: Client, rows: Sequence[PhysicalGpuRow], listing: TaintRuleListing
) -> tuple[dict[str, str], list[str]]:
    """Return why each tainted GPU is tainted, by its PhysicalGPU's name, and notes on any ignored rules."""
    if not listing.rules:  # Listing a fleet's slices takes longer than everything else in this command.
        return {}, [FORBIDDEN_NOTE] if listing.forbidden else []
    from gpuyard.cli.kubectl.shared.allocator_snapshot import read_advertised_devices

    snapshot = await read_advertised_devices(client, {row.node for row in rows}, listing)
    devices_by_slot: dict[tuple[str, str], list[Device]] = {}
    for device in snapshot.all_devices():
        devices_by_slot.setdefault((device.node, device.slot), []).append(device)
    reasons = {}
    for row in rows:
        devices = devices_by_slot.get((row.node, row.slot), [])
        tainted = [device for device in devices if device.taint_rules]
        if tainted:
            rules = join_names(rule.name for device in tainted for rule in device.taint_rules)
            extent = "it" if len(tainted) == len(devices) else f"{len(tainted)} of its {len(devices)} devices"
            reasons[row.name] = f"the DeviceTaintRule {rules} keeps new pods off {extent}"
    return reasons, snapshot.caveats


def _policy_problems(policies: Sequence[GenericObject]) -> Iterator[str]:
    if not policies:
        yield "There is no ClusterPolicy, so no agent keeps this information up to date."
    for policy in policies:
        name = policy["metadata"]["name"]
        ready = conditions_by_type(policy).get("Ready")
        if not ready:
            yield f"policy {name}: no controller has seen it"
        elif ready["reason"] != "Ignored":
            messages = policy["status"].get("errors", [])
            if ready["status"] != "True":
                messages = [ready["message"], *messages]
            for message in filter(None, dict.fromkeys(messages)):
                yield f"policy {name}: {message.splitlines()[0]}"
