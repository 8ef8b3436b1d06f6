"""What `drain` says of the pods that it would evict, and of those that block it."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from gpuyard.api import history
from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.cli.kubectl.shared.cluster import Placed
from gpuyard.cli.kubectl.shared.session import Session
from gpuyard.domain.text import join_truncated
from gpuyard.kube.kinds import POD, is_terminating
from gpuyard.kube.pods import DELETE_EMPTY_DIR, EVICTION_RISKS, FORCE, missing_eviction_settings

_FLAGS = {FORCE: "--force", DELETE_EMPTY_DIR: "--delete-emptydir-data"}
_NAMED = 10


def describe_blockers(needs: Mapping[str, Collection[str]]) -> str | None:
    """`needs` has, by pod, the settings that its eviction lacks."""
    return "; ".join(_complaints(needs)) or None


async def preview(
    session: Session, covered: Sequence[Placed], *, force: bool, delete_empty_dir: bool
) -> None:
    """Says which pods would block a drain of these GPUs."""
    try:
        pods = {name: pod for placed in covered for name, pod in (await _holders(session, placed)).items()}
    except GpuyardError as error:
        session.say(f"warning: the pods that would block the drain cannot be named: {error}")
        return
    needs = {
        name: missing_eviction_settings(pod, force=force, delete_empty_dir=delete_empty_dir)
        for name, pod in pods.items()
    }
    for complaint in _complaints(needs):
        session.say(f"warning: {complaint}")


def _complaints(needs: Mapping[str, Collection[str]]) -> Iterator[str]:
    for setting, flag in _FLAGS.items():
        if names := sorted(name for name, missing in needs.items() if setting in missing):
            yield (
                f"cannot evict pods that {EVICTION_RISKS[setting]} (give {flag} to allow it): "
                + join_truncated(names, _NAMED)
            )


async def _holders(session: Session, placed: Placed) -> dict[str, Json]:
    client, found = await session.client(), {}
    for hold in (await session.ask(history.HOLDS_PATH, node=placed.node))["holds"]:
        if hold["slot"] == placed.gpu.address:
            namespace, _, name = hold["pod"].partition("/")
            if (pod := await client.get_or_none(POD.path(namespace, name))) and not is_terminating(pod):
                found[hold["pod"]] = pod
    return found
