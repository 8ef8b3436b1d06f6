"""Reads and edits an object's managedFields, from which server-side apply finds its conflicts."""

from collections.abc import Sequence
from http import HTTPStatus

from gpuyard.api.json_types import Json
from gpuyard.kube.client import Client
from gpuyard.kube.errors import ApiError

Field = Sequence[str]
"""The keys that lead to a field from the top of its object."""

RELEASE_NAME = ("metadata", "annotations", "meta.helm.sh/release-name")
"""Helm writes this on each object of a release, and `helm template` does not print it."""
LAST_APPLIED = ("metadata", "annotations", "kubectl.kubernetes.io/last-applied-configuration")

_TRIES = 10


def managers_of(item: Json, field: Field) -> set[str]:
    return {entry["manager"] for entry in _entries(item) if _has(entry["fieldsV1"], field)}


async def release_to_helm(client: Client, path: str, fields: Sequence[Field]) -> None:
    """Take these fields from every manager but Helm, which can then change them. No value changes."""
    for tries_left in reversed(range(_TRIES)):
        item = await client.get_or_none(path)
        if not item or not managers_of(item, RELEASE_NAME):
            return
        entries = [
            entry
            if _has(entry["fieldsV1"], RELEASE_NAME)
            else entry | {"fieldsV1": _without(entry["fieldsV1"], fields)}
            for entry in _entries(item)
        ]
        if entries == _entries(item):
            return
        change = {"resourceVersion": item["metadata"]["resourceVersion"], "managedFields": entries}
        try:
            await client.patch(path, {"metadata": change})
        except ApiError as error:
            # The object's status may be written at any moment.
            if error.status != HTTPStatus.CONFLICT or not tries_left:
                raise
        else:
            return


def _entries(item: Json) -> list[Json]:
    return [entry for entry in item["metadata"].get("managedFields", ()) if "fieldsV1" in entry]


def _has(managed: Json, field: Field) -> bool:
    return not field or (f"f:{field[0]}" in managed and _has(managed[f"f:{field[0]}"], field[1:]))


def _without(managed: Json, fields: Sequence[Field]) -> Json:
    left = {}
    for key, inner in managed.items():
        below = [field[1:] for field in fields if f"f:{field[0]}" == key]
        # An empty set would stand for the section itself, so a section that loses its last field goes too.
        if all(below) and ((rest := _without(inner, below)) or not inner):
            left[key] = rest
    return left
