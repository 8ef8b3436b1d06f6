"""Parses YAML and JSON that others wrote, within limits on size and nesting.

Callers pass a file's bytes, and the parsers work out UTF-8 and UTF-16 by their own specifications.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import yaml

from gpuyard.api.errors import GpuyardError

MAX_DEPTH = 32
MAX_VALUES = 100_000

_TOO_DEEP = f"nests more than {MAX_DEPTH} deep"
_NULL = "tag:yaml.org,2002:null"
_MERGE = "tag:yaml.org,2002:merge"
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def load_json(data: bytes) -> Any:
    """Return the document, or raise ValueError."""
    try:
        document = json.loads(data)
        if not is_too_deep(document):
            return document
    except RecursionError:
        pass
    raise ValueError(f"it {_TOO_DEEP}")


def is_too_deep(document: object) -> bool:
    level = [document]
    for _ in range(MAX_DEPTH + 1):
        containers = [value for value in level if isinstance(value, dict | list)]
        if not containers:
            return False
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    return True


def load_yaml(text: str | bytes, source: str, *, last_key_wins: bool = False) -> Any:
    """An error names `source` and the line, and quotes no value: the text may hold a secret."""
    with _errors_without_values(text, source):
        roots = _roots(text, source)
        if len(roots) > 1:
            raise GpuyardError(f"{source} has a second YAML document at line {roots[1].start_mark.line + 1}")
        if roots and not last_key_wins:
            _check_keys(roots[0], source)
        return yaml.constructor.SafeConstructor().construct_document(roots[0]) if roots else None


def load_yaml_stream(text: str | bytes, source: str) -> list[Any]:
    """Return every document in JSON's types. Of two equal keys the last wins, as with Helm and kubectl."""
    with _errors_without_values(text, source):
        construct = yaml.constructor.SafeConstructor().construct_document
        return [as_json(construct(root)) for root in _roots(text, source)]


def as_json(value: Any) -> Any:
    """Make strings of the keys and values that only YAML has, such as dates and numbers as keys."""
    if isinstance(value, dict):
        return {str(key): as_json(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [as_json(inner) for inner in value]
    return value if isinstance(value, str | int | float | None) else str(value)


def _roots(text: str | bytes, source: str) -> list[yaml.Node]:
    _check_size(text, source)
    # A `---` at either end makes an empty document.
    return [root for root in yaml.compose_all(text, _LOADER) if root.tag != _NULL]


@contextmanager
def _errors_without_values(text: str | bytes, source: str) -> Iterator[None]:
    try:
        yield
    # A tag that does not fit its value gets through PyYAML as whatever Python raised.
    except (yaml.YAMLError, ValueError, OverflowError, LookupError, AttributeError, TypeError) as error:
        # libyaml has a limit of its own, which it can reach while it looks ahead.
        if "nesting depth" in str(getattr(error, "problem", "")):
            raise GpuyardError(f"{source} {_TOO_DEEP}") from None
        mark = getattr(error, "problem_mark", None)
        # The parser puts the end of the text on a line that does not exist.
        line = f" at line {min(mark.line + 1, len(text.splitlines()))}" if mark else ""
        raise GpuyardError(f"{source} is not valid YAML{line}") from None


def _check_keys(node: yaml.Node, source: str) -> None:
    """PyYAML would drop the earlier of two equal keys in silence."""
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _check_keys(item, source)
    elif isinstance(node, yaml.MappingNode):
        seen = set[str]()
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != _MERGE:
                if key.value in seen:
                    line = key.start_mark.line + 1
                    raise GpuyardError(f"{source} has the key {key.value!r:.60} twice, at line {line}")
                seen.add(key.value)
            _check_keys(value, source)


def _check_size(text: str | bytes, source: str) -> None:
    """An alias counts as all that it stands for, since a few lines of them can stand for billions."""
    count = 0
    # For each anchor, these hold the number of values that it stands for, and how deep they nest.
    anchor_sizes: dict[str | None, int] = {}
    anchor_depths: dict[str | None, int] = {}
    # Each collection that has not ended yet has its anchor here, with the count at its start.
    open_collections: list[tuple[str | None, int]] = []
    depths = [0]
    for event in yaml.parse(text, _LOADER):
        size = 1
        depth = 0
        if isinstance(event, yaml.CollectionStartEvent):
            # An alias inside the collection that it names would stand for endlessly many values.
            anchor_sizes[event.anchor] = MAX_VALUES
            anchor_depths[event.anchor] = 0
            open_collections.append((event.anchor, count))
            depths.append(0)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, count_at_start = open_collections.pop()
            size = 0
            depth = depths.pop() + 1
            anchor_sizes[anchor] = count - count_at_start
            anchor_depths[anchor] = depth
        elif isinstance(event, yaml.AliasEvent):
            size = anchor_sizes.get(event.anchor, 1)
            depth = anchor_depths.get(event.anchor, 0)
        count += size
        depths[-1] = max(depths[-1], depth)
        if len(open_collections) + depth > MAX_DEPTH:
            raise GpuyardError(f"{source} {_TOO_DEEP}")
        if count > MAX_VALUES:
            raise GpuyardError(f"{source} has more than {MAX_VALUES:,} values")
