"""The metrics of NVSentinel's metadata collector, under that program's names."""

from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from gpuyard.kubeletplugin.nvsentinel.metadata_file import MetadataFile
from gpuyard.kubeletplugin.pods.tracker import PodTracker


def collect(pod_tracker: PodTracker, metadata_file: MetadataFile) -> Iterator[Metric]:
    yield CounterMetricFamily(
        "metadata_collector_pod_mapper_failures_total",
        "Failures to annotate pods with their GPUs.",
        value=pod_tracker.failures,
    )
    yield GaugeMetricFamily(
        "metadata_collector_pod_mapper_consecutive_failures",
        "Failures to annotate pods since the last success.",
        value=pod_tracker.consecutive_failures,
    )
    if not metadata_file.path:
        return
    yield GaugeMetricFamily(
        "metadata_collector_collection_completed_timestamp_seconds",
        "When the GPU metadata was last collected, or 0 if it has not been.",
        value=metadata_file.completed,
    )
    failures = CounterMetricFamily(
        "metadata_collector_nvidia_smi_failures_total", "Runs of nvidia-smi that failed.", labels=["command"]
    )
    for command, count in metadata_file.failures.items():
        failures.add_metric([command], count)
    yield failures
