"""`kubectl gpu status`: one line about the fleet, and then only the GPUs and nodes that need attention."""

import asyncio
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

from gpuyard.allocator.device import CORDONED, TAINTED, Device
from gpuyard.allocator.taint_rules import FORBIDDEN_NOTE
from gpuyard.api.clusterpolicy.names import TAKEN_OVER_CONDITION
from gpuyard.api.json_types import Json
from gpuyard.api.physicalgpu.names import ConditionType, ManagementState, Phase
from gpuyard.cli.kubectl.shared.cluster import list_required, node_statuses
from gpuyard.cli.kubectl.shared.command import Selector, command, group
from gpuyard.cli.kubectl.shared.gpu_health import affecting, fault_entries, next_step, warning_entries
from gpuyard.cli.kubectl.shared.gpu_pods import query_allocations
from gpuyard.cli.kubectl.shared.output import Cell, CommandResult, RedText, Table, counted, join_names
from gpuyard.cli.kubectl.shared.physicalgpus import PhysicalGpu, PhysicalGpuRow, fetch_gpus, list_gpu_rows
from gpuyard.cli.kubectl.shared.session import Session
from gpuyard.cli.kubectl.shared.unserved_resources import CURE_INTRODUCTION, find_unserved_resources
from gpuyard.cli.kubectl.shared.validations import list_failed_validations
from gpuyard.domain.validation_stages import ValidationStage
from gpuyard.kube.client import Client
from gpuyard.kube.conditions import conditions_by_type, is_condition_true
from gpuyard.kube.kinds import CLUSTER_POLICY
from gpuyard.kube.objects import GenericObject
from gpuyard.kube.taint_rules import TaintRuleListing, list_taint_rules

app = group()

_READY = "ready"
_PASSTHROUGH = "passthrough"
_UNREACHABLE = "unreachable"
_UNVALIDATED = "unvalidated"
_WARNING = "warning"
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
_DETAIL_COLUMNS: dict[str, Cell] = {
    "PODS": lambda entry: ", ".join(entry.get("pods") or ()),
    "ACTION": "action",
    "EVIDENCE": lambda entry: "; ".join(
        finding["evidence"]
        for finding in (*entry.get("faults", ()), *entry.get("warnings", ()))
        if "evidence" in finding
    ),
}


@command(app, queries_controller=True)
async def status(session: Session, selector: Selector = None) -> CommandResult:
    """Summarize the fleet in one line, and list only the GPUs and nodes that need attention.

    For each such GPU, it names the pods that are affected, the evidence and the advised action.
    The exit code is 3 if a GPU has failed, a node is unreachable or failed its validation, the
    ClusterPolicy reports a problem, or a pod is Pending because DRA cannot serve its extended resource.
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

    exceptions, pod_notes = await _gpu_exceptions(session, rows, states, taint_reasons)
    caveats += pod_notes
    for node, gpu_count in gpus_per_node.items():
        exceptions += _node_exceptions(node, nodes[node], gpu_count, failed_validations.get(node, ()))
    exceptions.sort(
        key=lambda entry: (entry["state"] not in _PROBLEM_STATES, entry["node"], entry.get("slot", ""))
    )

    counts = Counter(states.values())
    in_use = sum(row.in_use for row in rows)
    problems = list(_policy_problems(policies))
    if unserved := await find_unserved_resources(client, policies, rows):
        sentence = unserved.message[:1].upper() + unserved.message[1:]
        (problems if unserved.pods else caveats).extend([f"{sentence}. {CURE_INTRODUCTION}", unserved.cure])
    caveats += _observed_node_notes(policies)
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
    found_problem = bool(problems) or any(entry["state"] in _PROBLEM_STATES for entry in exceptions)
    return CommandResult(data, [summary, *problems, *_tables(exceptions), *caveats], found_problem)


def _tables(exceptions: Sequence[Json]) -> Iterator[str | Table]:
    """People get the details as a second table, because all the columns would not fit on one line."""
    yield Table(exceptions, _COLUMNS | _DETAIL_COLUMNS, shown=False)
    yield Table(exceptions, _COLUMNS, wide_only=("UUID", "MODEL"))
    details = Table(exceptions, _DETAIL_COLUMNS).rows(wide=True)
    if detailed := [entry for entry, cells in zip(exceptions, details, strict=True) if any(cells)]:
        yield ""
        yield Table(detailed, {"NODE": "node", "SLOT": "slot", **_DETAIL_COLUMNS})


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
    session: Session,
    rows: Sequence[PhysicalGpuRow],
    states: Mapping[str, str],
    taint_reasons: Mapping[str, str],
) -> tuple[list[Json], list[str]]:
    """Return an entry for each GPU that needs attention, and notes on the pods that could not be named."""
    listed_states = {}
    for row in rows:
        state = states[row.name]
        if state not in (*_NORMAL_STATES, *_NODE_WIDE_STATES):
            listed_states[row.name] = state
        elif row.has_warning and state != _UNREACHABLE:
            listed_states[row.name] = _WARNING
    rows = [row for row in rows if row.name in listed_states]
    in_use = sorted((listed_states[row.name] not in _PROBLEM_STATES, row.node) for row in rows if row.in_use)
    # A table row lacks the faults and the cordon's reason, so these few objects are fetched whole.
    fetched, (allocations, notes) = await asyncio.gather(
        fetch_gpus(await session.client(), rows),
        query_allocations(session, list(dict.fromkeys(node for _, node in in_use))),
    )
    physical_gpus = {physical.name: physical for physical in fetched}
    exceptions = []
    for row in rows:
        state = listed_states[row.name]
        physical = physical_gpus.get(row.name)
        why = taint_reasons[row.name] if state == TAINTED else _why(physical, state) or row.short_message
        if row.cordoned and state != CORDONED:
            why += " (cordoned)"
        entry = {
            "node": row.node,
            "slot": row.slot,
            "serial": row.serial,
            "uuid": row.uuid,
            "model": row.model,
            "state": state,
            "why": why,
        }
        if physical:
            entry |= _details(physical, allocations.get(row.node) if row.in_use else [])
        exceptions.append(entry)
    return exceptions, notes


def _why(physical: PhysicalGpu | None, state: str) -> str | None:
    if physical and state == CORDONED:
        return conditions_by_type(physical.body).get(ConditionType.CORDONED, {}).get("message")
    if physical and state == _WARNING:
        return "; ".join(warning["message"] for warning in warning_entries(physical))
    return None


def _details(physical: PhysicalGpu, node_allocations: Sequence[Json] | None) -> Json:
    """`node_allocations` is None if the controller has not said which pods the node has."""
    faults = fault_entries(physical)
    warnings = warning_entries(physical)
    findings = faults or warnings
    # A cordon concerns the whole GPU, whereas a fault may concern only one of its partitions.
    concerns_all = not findings or is_condition_true(physical.body, ConditionType.CORDONED)
    pods = {
        allocation["pod"]
        for allocation in node_allocations or ()
        if allocation["slot"] == physical.gpu.address
        and (concerns_all or affecting(physical, findings, allocation.get("device", "")))
    }
    return {
        "pods": None if node_allocations is None else sorted(pods),
        "action": next_step(physical),
        "faults": faults,
        "warnings": warnings,
    }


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


def _observed_node_notes(policies: Sequence[GenericObject]) -> Iterator[str]:
    for policy in policies:
        condition = conditions_by_type(policy).get(TAKEN_OVER_CONDITION)
        if condition and condition["reason"] == "OperatorRunning":
            yield f"{condition['message']}."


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
