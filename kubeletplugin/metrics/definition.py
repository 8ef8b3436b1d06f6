"""How a `gpuyard_gpu_*` metric is defined, and what it is read from."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from gpuyard.domain.metric_families import LabelledValue
from gpuyard.domain.telemetry import GpuContainer, GpuReport


@dataclass(frozen=True)
class GpuSnapshot:
    """What the agent knows of one GPU at the time of a scrape."""

    report: GpuReport
    fault_kinds: Sequence[str] | None
    """None if the GPU's health is not reported."""
    warning_kinds: Collection[str]
    cordoned: bool
    xid_counts: Mapping[int, int]
    sample_age: float | None
    pod_count: int


@dataclass(frozen=True)
class GpuMetric:
    """How one metric is read from a snapshot. A name that ends in `_total` makes it a counter."""

    name: str
    documentation: str
    read: Callable[[GpuSnapshot], Iterable[LabelledValue]]
    """Returns the GPU's values, each with the labels that it has besides the GPU's."""
    labels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The names of those labels for the docs, each with its values if they are fixed."""


def pod_shares(containers: Iterable[GpuContainer]) -> Iterator[LabelledValue]:
    """Divide 1 equally among the containers' pods."""
    pods = {(container.namespace, container.pod) for container in containers}
    for namespace, pod in pods:
        yield {"namespace": namespace, "pod": pod}, 1 / len(pods)
