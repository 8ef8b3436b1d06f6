"""Works out the writes that turn a pool's stored ResourceSlices into the desired ones."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpuyard.api.json_types import Json
from gpuyard.kube.objects import ResourceSlice


@dataclass(frozen=True)
class Writes:
    delete: Sequence[ResourceSlice] = ()
    put: Sequence[Json] = ()
    """A slice with a resourceVersion replaces the stored one. Any other is created."""


def difference(wanted: Sequence[Json], stored: Sequence[ResourceSlice]) -> Writes:
    """Any change raises the generation of the whole pool, so that no reader acts on half of an update."""
    stored_by_name = {item["metadata"]["name"]: item for item in stored}
    generation = max((item["spec"]["pool"]["generation"] for item in stored), default=0)
    stored_specs = {name: item["spec"] for name, item in stored_by_name.items()}
    wanted_specs = {item["metadata"]["name"]: _at_generation(generation, item)["spec"] for item in wanted}
    if wanted_specs == stored_specs:
        return Writes()
    put = []
    for item in wanted:
        existing = stored_by_name.pop(item["metadata"]["name"], None)
        metadata = existing["metadata"] if existing else item["metadata"]
        put.append(_at_generation(generation + 1, item) | {"metadata": metadata})
    return Writes(delete=list(stored_by_name.values()), put=put)


def _at_generation(generation: int, item: Json) -> Json:
    pool = item["spec"]["pool"] | {"generation": generation}
    return item | {"spec": item["spec"] | {"pool": pool}}
