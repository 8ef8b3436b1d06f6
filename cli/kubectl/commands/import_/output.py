"""Writes the YAML of `kubectl gpu import`, and its report for standard error."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence

import yaml

from gpuyard.api.json_types import Json
from gpuyard.cli.kubectl.shared.output import join_names
from gpuyard.vendors.importing.result import Imported


class _Dumper(yaml.SafeDumper):
    """Writes a ConfigMap's files as blocks, and no anchors."""

    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        # Go's parser reads more as a number or a bool than PyYAML does, such as 1e3 and y.
        is_doubtful = text.lower() in ("y", "n") or text.lstrip("+-.")[:1].isdigit()
        style = "|" if "\n" in text else '"' if is_doubtful else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def to_yaml(documents: Sequence[Json]) -> str:
    """Control characters are escaped, so the text is safe for a terminal."""
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=1000)


def report_lines(imported: Imported, namespace: str, *, as_values: bool) -> Iterator[str]:
    yield from imported.notes
    if imported.chart_values and not as_values:
        yield "No resource holds these values of the chart, so give them to Helm or use --values:"
        for path, value in _assignments(imported.chart_values):
            yield f"  {path}: {json.dumps(value)}"
    into = f"into the namespace {namespace}"
    for name in sorted(imported.missing_config_maps.keys() - imported.optional_config_maps):
        yield f"The ConfigMap {name} was not found. Give it with -f, or copy it {into} before you install."
    for name in imported.withheld_config_maps:
        yield f"The ConfigMap {name} may hold a credential, so it is not printed. Copy it {into}."
    for name in sorted(imported.secrets):
        yield f"Copy the Secret {name} {into}."
    if imported.unused:
        yield f"These documents were skipped: {join_names(item.title for item in imported.unused)}."
    yield from _omission_lines(imported)


def _assignments(values: Json) -> Iterator[tuple[str, object]]:
    for section, inner in values.items():
        if isinstance(inner, dict):
            yield from ((f"{section}.{key}", value) for key, value in inner.items())
        else:
            yield section, inner


def _omission_lines(imported: Imported) -> Iterator[str]:
    paths: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for omission in imported.omissions:
        paths[omission.origin][omission.reason].append(omission.path)
    for origin, by_reason in paths.items():
        yield f"These settings of {origin} are in use, and are not carried over:"
        for reason, listed in by_reason.items():
            yield f"  {', '.join(listed)}: {reason}"
