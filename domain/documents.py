"""YAML and JSON that others wrote."""

import json
from typing import Any

import yaml

from gpuyard.api.errors import GpuyardError

MAX_DEPTH = 32
MAX_VALUES = 100_000

_TOO_DEEP = f"nests more than {MAX_DEPTH} deep"
_NULL, _MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def load_json(data: bytes) -> Any:
    """Raises ValueError."""
    try:
        if not is_too_deep(document := json.loads(data)):
            return document
    except RecursionError:
        pass
    raise ValueError(f"it {_TOO_DEEP}")


def is_too_deep(document: object) -> bool:
    level = [document]
    for _ in range(MAX_DEPTH + 1):
        if not (holders := [own for own in level if isinstance(own, dict | list)]):
            return False
        level = [inner for own in holders for inner in (own.values() if isinstance(own, dict) else own)]
    return True


def load_yaml(text: str | bytes, source: str, *, last_key_wins: bool = False) -> Any:
    """An error names `source` and the line, and quotes no value: the text may hold a secret."""
    try:
        _check_size(text, source)
        # A `---` at either end makes an empty document.
        roots = [root for root in yaml.compose_all(text, _LOADER) if root.tag != _NULL]
        if len(roots) > 1:
            raise GpuyardError(f"{source} has a second YAML document at line {roots[1].start_mark.line + 1}")
        if roots and not last_key_wins:
            _check_keys(roots[0], source)
        return yaml.constructor.SafeConstructor().construct_document(roots[0]) if roots else None
    # A tag that does not fit its value gets through PyYAML as whatever Python raised.
    except (yaml.YAMLError, ValueError, OverflowError, LookupError, AttributeError, TypeError) as error:
        # libyaml has a limit of its own, which it can reach while it looks ahead.
        if "nesting depth" in str(getattr(error, "problem", "")):
            raise GpuyardError(f"{source} {_TOO_DEEP}") from None
        mark = getattr(error, "problem_mark", None)
        # It puts the end of the text on a line that is not there.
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
    count, anchors = 0, dict[str | None, tuple[int, int]]()
    open_: list[tuple[str | None, int]] = []
    heights = [0]
    for event in yaml.parse(text, _LOADER):
        if isinstance(event, yaml.CollectionStartEvent):
            anchors[event.anchor] = MAX_VALUES, 0  # For one that is inside itself.
            open_.append((event.anchor, count))
            heights.append(0)
            size, height = 1, 0
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, before), size, height = open_.pop(), 0, heights.pop() + 1
            anchors[anchor] = count - before, height
        elif isinstance(event, yaml.AliasEvent):
            size, height = anchors.get(event.anchor, (1, 0))
        else:
            size, height = 1, 0
        count, heights[-1] = count + size, max(heights[-1], height)
        if len(open_) + height > MAX_DEPTH:
            raise GpuyardError(f"{source} {_TOO_DEEP}")
        if count > MAX_VALUES:
            raise GpuyardError(f"{source} has more than {MAX_VALUES:,} values")
