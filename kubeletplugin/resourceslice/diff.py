from collections.abc import Sequence
from dataclasses import dataclass

from gpuyard.api.json_types import Json


@dataclass(frozen=True)
class Writes:
    delete: Sequence[Json] = ()
    put: Sequence[Json] = ()
    """A slice with a resourceVersion replaces the stored one; any other is new."""


def difference(wanted: Sequence[Json], stored: Sequence[Json]) -> Writes:
    """Any change raises the generation of the whole pool, so that nobody reads half of an update."""
    current = {item["metadata"]["name"]: item for item in stored}
    generation = max((item["spec"]["pool"]["generation"] for item in stored), default=0)
    if len(stored) == len(wanted) and all(
        _at(generation, item)["spec"] == current.get(item["metadata"]["name"], {}).get("spec")
        for item in wanted
    ):
        return Writes()
    put = []
    for item in wanted:
        metadata = current.pop(item["metadata"]["name"], item)["metadata"]
        put.append(_at(generation + 1, item) | {"metadata": metadata})
    return Writes(delete=list(current.values()), put=put)


def _at(generation: int, item: Json) -> Json:
    return item | {"spec": item["spec"] | {"pool": item["spec"]["pool"] | {"generation": generation}}}
