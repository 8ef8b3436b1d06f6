"""The `gpuyard_gpu_*` metrics that have a series for each partition of a GPU."""

from collections.abc import Callable, Iterable, Iterator

from gpuyard.domain.metric_families import LabelledValue
from gpuyard.domain.telemetry import Measure, PartitionReport
from gpuyard.kubeletplugin.metrics.definition import GpuMetric, GpuSnapshot, pod_shares


def _of_each_partition(
    name: str, documentation: str, read: Callable[[PartitionReport], Iterable[LabelledValue]], *labels: str
) -> GpuMetric:
    def read_all(snapshot: GpuSnapshot) -> Iterator[LabelledValue]:
        for partition in snapshot.report.partitions:
            for more, value in read(partition):
                yield {"partition": str(partition.id), "profile": partition.profile, **more}, value

    return GpuMetric(name, documentation, read_all, dict.fromkeys(("partition", "profile", *labels), ()))


def _measured(name: str, documentation: str, measure: Measure) -> GpuMetric:
    return _of_each_partition(
        name, documentation, lambda part: [({}, part.values[measure])] if measure in part.values else []
    )


PARTITION_METRICS = (
    _of_each_partition(
        "gpuyard_gpu_partition_size_ratio",
        "The MIG instance's share of the GPU's compute slices.",
        lambda partition: [({}, partition.size)] if partition.size else [],
    ),
    _measured(
        "gpuyard_gpu_partition_utilization_ratio",
        "The share of time in which the MIG instance ran any work. Only a GPU with GPM has it.",
        Measure.ENGINE_ACTIVE,
    ),
    _measured(
        "gpuyard_gpu_partition_memory_used_bytes",
        "The MIG instance's memory that is allocated.",
        Measure.MEMORY_USED,
    ),
    _measured(
        "gpuyard_gpu_partition_memory_free_bytes",
        "The MIG instance's memory that can be allocated.",
        Measure.MEMORY_FREE,
    ),
    _of_each_partition(
        "gpuyard_gpu_holder_partition_share_ratio",
        "1 divided equally among the pods that use the MIG instance. Only an authorized scrape has it.",
        lambda partition: pod_shares(partition.containers),
        "namespace",
        "pod",
    ),
)
