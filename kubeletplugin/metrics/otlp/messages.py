"""Series and log lines as OTLP requests."""

import json
import logging
from collections.abc import Iterable, Mapping

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.logs.v1 import logs_pb2 as logs
from opentelemetry.proto.metrics.v1.metrics_pb2 import AGGREGATION_TEMPORALITY_CUMULATIVE as CUMULATIVE

from gpuyard.domain.telemetry import Distribution, Series
from gpuyard.runtime.logs import extra_fields
from gpuyard.runtime.metrics import by_family

MAX_TEXT = 2048

_SCOPE = "gpuyard"
_SEVERITIES = {
    logging.DEBUG: logs.SEVERITY_NUMBER_DEBUG,
    logging.INFO: logs.SEVERITY_NUMBER_INFO,
    logging.WARNING: logs.SEVERITY_NUMBER_WARN,
}


def metrics_request(
    resource: Mapping[str, str], series: Iterable[Series], began: int, now: int
) -> ExportMetricsServiceRequest:
    """With Prometheus's names and no unit, so that a gateway which translates them back changes none."""
    request = ExportMetricsServiceRequest()
    source = request.resource_metrics.add(resource={"attributes": _attributes(resource)})
    scope = source.scope_metrics.add(scope={"name": _SCOPE})
    for family, points in by_family(series).items():
        metric = scope.metrics.add(name=family.name, description=family.help)
        for labels, value in points:
            if isinstance(value, Distribution):
                metric.histogram.aggregation_temporality = CUMULATIVE
                metric.histogram.data_points.add(
                    attributes=_attributes(labels),
                    start_time_unix_nano=began,
                    time_unix_nano=now,
                    count=sum(value.buckets),
                    sum=value.sum,
                    bucket_counts=value.buckets,
                    explicit_bounds=value.bounds,
                )
                continue
            data = metric.sum if family.kind == "counter" else metric.gauge
            point = data.data_points.add(attributes=_attributes(labels), time_unix_nano=now, as_double=value)
            if family.kind == "counter":
                metric.sum.aggregation_temporality, metric.sum.is_monotonic = CUMULATIVE, True
                point.start_time_unix_nano = began
    return request


def log_record(record: logging.LogRecord) -> logs.LogRecord:
    fields = {
        name: value if isinstance(value, str) else json.dumps(value, default=str).strip('"')
        for name, value in extra_fields(record).items()
    }
    return logs.LogRecord(
        time_unix_nano=int(record.created * 1e9),
        severity_number=_SEVERITIES.get(record.levelno, logs.SEVERITY_NUMBER_ERROR),
        severity_text=record.levelname,
        body=_text(record.getMessage()),
        attributes=_attributes(fields),
    )


def logs_request(resource: Mapping[str, str], records: Iterable[logs.LogRecord]) -> ExportLogsServiceRequest:
    request = ExportLogsServiceRequest()
    source = request.resource_logs.add(resource={"attributes": _attributes(resource)})
    source.scope_logs.add(scope={"name": _SCOPE}, log_records=records)
    return request


def _attributes(values: Mapping[str, str]) -> list[KeyValue]:
    return [KeyValue(key=key, value=_text(value)) for key, value in values.items()]


def _text(value: str) -> AnyValue:
    # A path may have bytes that are not UTF-8, which protobuf refuses.
    return AnyValue(string_value=value[:MAX_TEXT].encode(errors="replace").decode())
