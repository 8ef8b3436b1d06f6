"""Turns a forecast and its verdicts into the result of `migrate plan`."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from gpuyard.allocator.device_plugins import gpu_resources
from gpuyard.api.json_types import Json
from gpuyard.api.modes import Mode
from gpuyard.cli.kubectl.commands.migrate.planning.forecast import Forecast
from gpuyard.cli.kubectl.commands.migrate.planning.verdicts import Finding, Verdict
from gpuyard.cli.kubectl.commands.migrate.planning.workloads import Workload
from gpuyard.cli.kubectl.shared.output import Cell, CommandResult, RedText, Table, counted, join_names
from gpuyard.kube.scheduling import runs_kubelet_1_34

_MAX_ROWS = 30
"""In a longer table, people are shown one row for all that differ only in their names."""

_NODE_COLUMNS: dict[str, Cell] = {
    "NODE": "node",
    "MODE": "mode",
    "PLUGIN OFFERS": "offers",
    "ITS PODS": "pods",
    "WILL OFFER": lambda entry: f"{entry['willOffer'] or 'no extended resource'} ({entry['target']})",
}
_CSV_COLUMNS: dict[str, Cell] = {
    "NAMESPACE": "namespace",
    "MANIFEST": "manifest",
    "NEEDS": "needs",
    "UNDER DRA": "outlook",
    "VERDICT": "verdict",
    "CURE": "cure",
}


def plan_result(
    forecast: Forecast, judged: Iterable[tuple[Workload, Sequence[Finding]]], unobserved: Sequence[str]
) -> CommandResult:
    manifests: list[Json] = []
    verdicts = Counter[Verdict]()
    for workload, findings in judged:
        verdicts[min((finding.verdict for finding in findings), key=lambda verdict: verdict.rank)] += 1
        manifests += (_manifest_entry(workload, finding) for finding in findings)
    nodes = [_node_entry(forecast, name) for name in sorted(forecast.targets)]
    unknown = list(_unknowns(forecast, unobserved, verdicts[Verdict.UNKNOWN]))
    harmed = sum(count for verdict, count in verdicts.items() if verdict.is_harmed)
    troubled = sum(bool(entry["problems"]) for entry in nodes)

    modes = set(forecast.targets.values())
    parts: list[str | Table] = [
        _summary(len(nodes), modes, harmed, troubled, is_complete=not unknown),
        *(f"Not known: {gap}." for gap in unknown),
        Table(manifests, _CSV_COLUMNS, shown=False),  # CSV takes the first table.
        Table(_merged(nodes, "node", ("mode", "offers", "willOffer", "target")), _NODE_COLUMNS),
    ]
    if lines := [line for key in ("problems", "labelChanges", "notes") for line in _node_lines(nodes, key)]:
        parts += ["", *lines]
    if manifests:
        rows = manifests
        if len(rows) > _MAX_ROWS:
            rows = sorted(rows, key=lambda entry: Verdict(entry["verdict"]).rank)
        rows = _merged(rows, "manifest", ("needs", "verdict", "outlook", "cure"))
        heading = "UNDER DRA" if modes == {Mode.DRA} else "AFTERWARDS"
        columns: dict[str, Cell] = {"NAMESPACE": "namespace", "MANIFEST": "manifest", "NEEDS": "needs"}
        parts += ["", Table(rows, columns | {heading: _outlook_cell})]
        if len(rows) < len(manifests):
            parts.append(
                "Rows that are alike are shown once. With -o csv or -o json, each workload is listed."
            )
    data = {"nodes": nodes, "manifests": manifests, "unknown": unknown}
    return CommandResult(data, parts, found_problem=bool(harmed or troubled or unknown))


def _summary(count: int, modes: set[Mode], harmed: int, troubled: int, *, is_complete: bool) -> str:
    names = {Mode.DRA: "DRA", Mode.DP: "gpuyard's device plugin"}
    destination = " and ".join(name for mode, name in names.items() if mode in modes)
    findings = []
    if harmed:
        findings.append(f"{counted(harmed, 'workload')} would need an edit or another cure")
    if troubled:
        findings.append(f"the GPUs of {counted(troubled, 'node')} would not be served as they are today")
    if not is_complete:
        findings.append("the plan is incomplete")
    outcome = ", and ".join(findings) or "no workload needs an edit"
    return f"To move {counted(count, 'node')} to {destination}, {outcome}. Running pods keep their GPUs."


def _manifest_entry(workload: Workload, finding: Finding) -> Json:
    return {
        "namespace": workload.namespace,
        "manifest": workload.manifest,
        "needs": finding.needs,
        "served": finding.verdict is Verdict.RUNS,
        "outlook": finding.outlook,
        "verdict": finding.verdict.value,
        "cure": finding.cure,
    }


def _outlook_cell(entry: Json) -> str:
    verdict = Verdict(entry["verdict"])
    text = f"{entry['outlook']}. Cure: {entry['cure']}" if entry["cure"] else str(entry["outlook"])
    if verdict.is_harmed or verdict is Verdict.UNKNOWN:
        return RedText(f"{verdict.upper().replace('-', ' ')}: {text}")
    return text


def _node_entry(forecast: Forecast, name: str) -> Json:
    before, after = forecast.offers[name]
    is_known = name not in forecast.unpredicted
    return {
        "node": name,
        "mode": str(forecast.mode_of(name) or "unknown"),
        "pods": forecast.plugin_pods[name],
        "offers": _amounts(gpu_resources(forecast.inputs.nodes[name])),
        "target": forecast.targets[name].value,
        "willOffer": _amounts(after.resources) if is_known else "unknown",
        "labelChanges": after.changed_labels(before),
        "problems": list(_problems(forecast, name)),
        "notes": list(_notes(forecast, name)),
    }


def _problems(forecast: Forecast, name: str) -> Iterator[str]:
    prediction = forecast.predictions.get(name)
    if not prediction:
        return
    yield from (f"{problem}. Cure: {cure}" for problem, cure in prediction.problems.items())
    before, after = forecast.offers[name]
    if "mps" in (value for key, value in before.labels.items() if key.endswith(".sharing-strategy")):
        yield (
            "the device plugin shares the GPUs through MPS, which gpuyard offers only to claims. "
            "Cure: use time slicing or claims, or leave the node out"
        )
    for resource, count in sorted(before.resources.items()):
        if (left := after.resources.get(resource, 0)) < count:
            cause = f", as {join_names(prediction.withheld)}" if prediction.withheld else ""
            cure = forecast.resource_cure(name, resource)
            yield f"{resource} would be cut from {count} to {left}{cause}. Cure: {cure}"


def _notes(forecast: Forecast, name: str) -> Iterator[str]:
    if name not in forecast.predictions:
        return
    node = forecast.inputs.nodes[name]
    if forecast.targets[name] is Mode.DRA:
        if forecast.plugin_pods[name]:
            yield "DRA withholds each GPU that a device plugin's pod has a part of, until that pod ends"
        if forecast.inputs.has_extended_resources and runs_kubelet_1_34(node) and gpu_resources(node):
            yield (
                "on Kubernetes 1.34, "
                "DRA serves extended resources only from five minutes after the plugin's last pod has ended"
            )
    facts = forecast.inputs.runtime_classes
    if facts and facts.loses_cdi(node):
        yield "containerd loses CDI with the operator's toolkit; set runtime.configure before removing it"


def _unknowns(forecast: Forecast, unobserved: Sequence[str], unjudged: int) -> Iterator[str]:
    yield from forecast.inputs.gaps
    if unobserved:
        yield f"gpuyard knows no GPU on {join_names(unobserved)}; check that its agent runs there"
    by_reason = defaultdict(list)
    for name, reason in forecast.stale.items():
        by_reason[reason].append(name)
    yield from (f"what {join_names(names)} will offer, as {reason}" for reason, names in by_reason.items())
    if unjudged:
        yield f"whether {counted(unjudged, 'workload')} will run"


def _node_lines(nodes: Sequence[Json], key: str) -> Iterator[str]:
    """Say each thing once, with the nodes that it is true of."""
    names_by_text = defaultdict(list)
    for entry in nodes:
        for text in entry[key]:
            names_by_text[text].append(entry["node"])
    for text, names in list(names_by_text.items())[:_MAX_ROWS]:
        yield f"{join_names(names)}: {'the label ' if key == 'labelChanges' else ''}{text}"
    if len(names_by_text) > _MAX_ROWS:
        yield f"With -o json, {len(names_by_text) - _MAX_ROWS:,} more of these are listed."


def _merged(entries: list[Json], name: str, alike: Sequence[str]) -> list[Json]:
    if len(entries) <= _MAX_ROWS:
        return entries
    groups = defaultdict(list)
    for entry in entries:
        groups[tuple(entry[key] for key in alike)].append(entry)
    rows = []
    for first, *others in groups.values():
        row: Json = first | {name: f"{first[name]} and {len(others):,} more" if others else first[name]}
        if "pods" in row:
            row["pods"] += sum(other["pods"] for other in others)
        rows.append(row)
    return rows


def _amounts(resources: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {resource}" for resource, count in resources.items() if count)
