"""YAML that others wrote."""

from typing import Any

import yaml

from gpuyard.api.errors import GpuyardError

MAX_DEPTH = 32


def load_yaml(text: str, source: str) -> Any:
    """An error names `source` and the line, and quotes nothing: the text may hold a secret."""
    try:
        depth = 0
        for event in yaml.parse(text, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise GpuyardError(f"{source} nests more than {MAX_DEPTH} deep")
        return yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        mark = getattr(error, "problem_mark", None)
        line = f" at line {mark.line + 1}" if mark else ""
        raise GpuyardError(f"{source} is not valid YAML{line}") from None
