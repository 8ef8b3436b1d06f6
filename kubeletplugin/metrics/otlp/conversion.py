"""Converts Prometheus metric families and Python log records to the OpenTelemetry SDK's data types."""

import json
import logging
import math
from collections.abc import Iterable, Iterator
from itertools import pairwise

import prometheus_client
from opentelemetry.logs import LogRecord, SeverityNumber
from opentelemetry.sdk.logs import ReadableLogRecord
from opentelemetry.sdk.metrics.export import (
    AggregationTemporality,
    Gauge,
    Histogram,
    HistogramDataPoint,
    Metric,
    MetricsData,
    NumberDataPoint,
    ResourceMetrics,
    ScopeMetrics,
    Sum,
)
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from gpuyard.runtime.logs import extra_fields

MAX_TEXT = 2048

_SCOPE = InstrumentationScope("gpuyard")
_SEVERITIES = {
    logging.DEBUG: SeverityNumber.DEBUG,
    logging.INFO: SeverityNumber.INFO,
    logging.WARNING: SeverityNumber.WARN,
}


def to_metrics_data(
    resource: Resource, families: Iterable[prometheus_client.Metric], start_ns: int, now_ns: int
) -> MetricsData:
    """Metrics keep their Prometheus names and get no unit, so that a gateway does not rename them."""
    metrics = [_metric(family, start_ns, now_ns) for family in families if family.samples]
    return MetricsData([ResourceMetrics(resource, [ScopeMetrics(_SCOPE, metrics, "")], "")])


def to_log_record(resource: Resource, record: logging.LogRecord) -> ReadableLogRecord:
    attributes = {
        name: _text(value if isinstance(value, str) else json.dumps(value, default=str).strip('"'))
        for name, value in extra_fields(record).items()
    }
    log_record = LogRecord(
        timestamp=int(record.created * 1e9),
        severity_number=_SEVERITIES.get(record.levelno, SeverityNumber.ERROR),
        severity_text=record.levelname,
        body=_text(record.getMessage()),
        attributes=attributes,
    )
    return ReadableLogRecord(log_record, resource, _SCOPE)


def _metric(family: prometheus_client.Metric, start_ns: int, now_ns: int) -> Metric:
    if family.type == "histogram":
        histogram = Histogram(
            list(_histogram_points(family, start_ns, now_ns)), AggregationTemporality.CUMULATIVE
        )
        return Metric(family.name, family.documentation, None, histogram)
    is_counter = family.type == "counter"
    points = [
        NumberDataPoint(
            _attributes(sample.labels), start_ns if is_counter else 0, now_ns, float(sample.value)
        )
        for sample in family.samples
    ]
    data = Sum(points, AggregationTemporality.CUMULATIVE, is_monotonic=True) if is_counter else Gauge(points)
    # The name of a counter's family lacks the `_total` that its samples have.
    return Metric(family.samples[0].name, family.documentation, None, data)


def _histogram_points(
    family: prometheus_client.Metric, start_ns: int, now_ns: int
) -> Iterator[HistogramDataPoint]:
    """For each label set, prometheus-client lists the cumulative buckets in order, and later the sum."""
    bounds: list[float] = []
    cumulative_counts = [0]
    for sample in family.samples:
        if sample.name == f"{family.name}_bucket":
            bounds.append(float(sample.labels["le"]))
            cumulative_counts.append(int(sample.value))
        elif sample.name == f"{family.name}_sum":
            yield HistogramDataPoint(
                attributes=_attributes(sample.labels),
                start_time_unix_nano=start_ns,
                time_unix_nano=now_ns,
                count=cumulative_counts[-1],
                sum=sample.value,
                bucket_counts=[upper - lower for lower, upper in pairwise(cumulative_counts)],
                explicit_bounds=[bound for bound in bounds if math.isfinite(bound)],
                min=None,
                max=None,
            )
            bounds = []
            cumulative_counts = [0]


def _attributes(labels: dict[str, str]) -> dict[str, str]:
    all_text = "".join(labels.values())
    if len(all_text) <= MAX_TEXT and all_text.isascii():  # This is nearly always so, and much cheaper.
        return labels
    return {name: _text(value) for name, value in labels.items()}


def _text(value: str) -> str:
    # A path may have bytes that are not UTF-8, which protobuf refuses.
    return value[:MAX_TEXT].encode(errors="replace").decode()
