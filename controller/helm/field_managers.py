"""Reads and edits an object's managedFields, from which server-side apply finds its conflicts."""

from collections.abc import Sequence
from http import HTTPStatus

from gpuyard.api.json_types import Json
from gpuyard.kube.client import Client
from gpuyard.kube.errors import ApiError
from gpuyard.kube.objects import KubeObject

Field = Sequence[str]
"""The keys that lead to a field from the top of its object."""

RELEASE_NAME = ("metadata", "annotations", "meta.helm.sh/release-name")
"""Helm writes this on each object of a release, and `helm template` does not print it."""
LAST_APPLIED = ("metadata", "annotations", "kubectl.kubernetes.io/last-applied-configuration")

_MAX_ATTEMPTS = 10


def managers_of(item: KubeObject, field: Field) -> set[str]:
    return {entry["manager"] for entry in _entries(item) if _contains(entry["fieldsV1"], field)}


async def release_to_helm(client: Client, path: str, fields: Sequence[Field]) -> None:
    """Take these fields from every manager but Helm, which can then change them. No value changes."""
    for attempt in range(1, _MAX_ATTEMPTS + 1):
        item = await client.get_or_none(path)
        if not item or not managers_of(item, RELEASE_NAME):
            return
        entries = [_released(entry, fields) for entry in _entries(item)]
        if entries == _entries(item):
            return
        metadata = {"resourceVersion": item["metadata"]["resourceVersion"], "managedFields": entries}
        try:
            await client.patch(path, {"metadata": metadata})
        except ApiError as error:
            # The object's status may be written at any moment.
            if error.status != HTTPStatus.CONFLICT or attempt == _MAX_ATTEMPTS:
                raise
        else:
            return


def _entries(item: KubeObject) -> list[Json]:
    return [entry for entry in item["metadata"].get("managedFields", ()) if "fieldsV1" in entry]


def _released(entry: Json, fields: Sequence[Field]) -> Json:
    """Return the managedFields entry without `fields`, unless the entry is Helm's."""
    if _contains(entry["fieldsV1"], RELEASE_NAME):
        return entry
    return entry | {"fieldsV1": _without(entry["fieldsV1"], fields)}


def _contains(field_set: Json, field: Field) -> bool:
    for name in field:
        if f"f:{name}" not in field_set:
            return False
        field_set = field_set[f"f:{name}"]
    return True


def _without(field_set: Json, fields: Sequence[Field]) -> Json:
    remaining = {}
    for key, children in field_set.items():
        fields_below = [field[1:] for field in fields if f"f:{field[0]}" == key]
        if not all(fields_below):  # An empty path means that this key is itself one of `fields`.
            continue
        remaining_children = _without(children, fields_below)
        # An empty set would stand for the section itself, so a section that loses its last field goes too.
        if remaining_children or not children:
            remaining[key] = remaining_children
    return remaining
