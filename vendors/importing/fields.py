"""Sets the fields of gpuyard's resources, and checks them against the resources' models."""

from typing import Any

from pydantic import ValidationError

from gpuyard.api.fields import Model
from gpuyard.api.json_types import Json
from gpuyard.api.names import DOMAIN
from gpuyard.api.schema import VERSION
from gpuyard.vendors.importing.settings import Settings, is_empty


def resource(kind: str, name: str, spec: Json) -> Json:
    """Return an object of one of gpuyard's kinds."""
    return {"apiVersion": f"{DOMAIN}/{VERSION}", "kind": kind, "metadata": {"name": name}, "spec": spec}


def set_field(tree: Json, path: str, value: Any) -> None:
    *parents, last = path.split(".")
    for key in parents:
        tree = tree.setdefault(key, {})
    tree[last] = value


def carry(settings: Settings, path: str, value: Any, model: type[Model], spec: Json, field: str) -> bool:
    """Set a field of `spec` to the value of the setting at `path`, and return whether that was done.

    If the model refuses the value, the setting is listed as omitted.
    """
    if is_empty(value):
        return False
    alone: Json = {}
    set_field(alone, field, value)
    try:
        model.model_validate(alone)
    except ValidationError as error:
        # The model's other required fields are missing here, which is no fault of this one.
        if any(problem["type"] != "missing" or len(problem["loc"]) > 1 for problem in error.errors()):
            settings.omit(path, f"gpuyard's field {field} does not accept this value")
            return False
    set_field(spec, field, value)
    return True
