"""The text that `/metrics` serves."""

from gpuyard.domain.metric_families import counter, gauge
from gpuyard.runtime.metrics import CallMetrics, exposition, registry_of


def lines_of(families):
    return exposition(families).decode().splitlines()


def test_a_counter_without_the_total_suffix_keeps_its_name_in_the_type_line():
    lines = lines_of([counter("DCGM_FI_DEV_ERRORS", "Help.", [({"gpu": 'a "b"'}, 3)])])
    assert lines[1:3] == ["# TYPE DCGM_FI_DEV_ERRORS counter", r'DCGM_FI_DEV_ERRORS{gpu="a \"b\""} 3.0']


def test_an_ordinary_counter_has_the_total_suffix_in_the_type_line():
    lines = lines_of([counter("errors_total", "Help.", [({}, 3)])])
    assert lines[1:] == ["# TYPE errors_total counter", "errors_total 3.0"]


def test_a_family_without_samples_is_left_out():
    assert lines_of([gauge("absent", "Help.", [])]) == []


def test_every_kind_of_call_has_its_series_before_the_first_call():
    lines = lines_of(CallMetrics("rpc", "calls", [{"call": "prepare"}]).collect())
    assert 'rpc_errors_total{call="prepare"} 0.0' in lines
    assert 'rpc_duration_seconds_count{call="prepare"} 0.0' in lines
    assert not any("_created" in line for line in lines)


def test_calls_without_labels_are_counted():
    calls = CallMetrics("reconcile", "reconciles", [{}])
    calls.observe(seconds=0.2, errors=1)
    lines = lines_of(calls.collect())
    assert 'reconcile_duration_seconds_bucket{le="0.25"} 1.0' in lines
    assert "reconcile_errors_total 1.0" in lines


def test_a_registry_has_the_process_metrics():
    assert registry_of().get_sample_value("process_resident_memory_bytes") > 0
