from collections.abc import Sequence

from gpuyard.api.json_types import Json
from gpuyard.api.names import DOMAIN
from gpuyard.kube.kinds import is_terminating

FINALIZER = f"{DOMAIN}/teardown"


def has_finalizer(policy: Json) -> bool:
    return FINALIZER in policy["metadata"].get("finalizers", [])


def select_active_policy(policies: Sequence[Json]) -> Json | None:
    """The oldest. One that is being deleted gives way to any other, and nothing is torn down between them."""

    def rank(policy: Json) -> tuple[object, ...]:
        metadata = policy["metadata"]
        # Creation times are whole seconds.
        return (
            is_terminating(policy),
            not has_finalizer(policy),
            metadata["creationTimestamp"],
            metadata["name"],
        )

    return min((p for p in policies if has_finalizer(p) or not is_terminating(p)), key=rank, default=None)
