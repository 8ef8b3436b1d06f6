"""Decodes the `healthSummary` and the `healthMask` that NVML gives for a GPU's NVLink fabric."""

from collections.abc import Mapping

from gpuyard.domain.telemetry import Measure

_HEALTHY = 1
_UNHEALTHY = 2
_LIMITED_CAPACITY = 3
# Each flag has two bits, at this offset.
_FLAGS = {
    Measure.FABRIC_BANDWIDTH_DEGRADED: 0,
    Measure.FABRIC_ROUTE_RECOVERING: 2,
    Measure.FABRIC_ROUTE_UNHEALTHY: 4,
    Measure.FABRIC_TIMEOUT_RECOVERING: 6,
}
# A flag that is 0 is not supported.
_TRUTH = {1: 1, 2: 0}
_CONFIGURATION_OFFSET = 8
_CONFIGURATION_IS_RIGHT = 1


def measures(summary: int, mask: int) -> dict[Measure, float]:
    """Return what the driver supports. One that is too old for a summary has 0 in its place."""
    values: dict[Measure, float] = {
        name: _TRUTH[bits] for name, offset in _FLAGS.items() if (bits := mask >> offset & 0b11) in _TRUTH
    }
    if configuration := mask >> _CONFIGURATION_OFFSET & 0b1111:
        values[Measure.FABRIC_MISCONFIGURED] = (
            0 if configuration == _CONFIGURATION_IS_RIGHT else configuration
        )
    if _HEALTHY <= summary <= _LIMITED_CAPACITY:
        values[Measure.FABRIC_UNHEALTHY] = int(summary == _UNHEALTHY)
        values[Measure.FABRIC_LIMITED] = int(summary == _LIMITED_CAPACITY)
    return values


def summary_and_mask(values: Mapping[str, float]) -> tuple[int, int]:
    """Undo `measures`, so that a recorded GPU can be replayed."""
    bits = {truth: bits for bits, truth in _TRUTH.items()}
    mask = sum(bits[bool(values[name])] << offset for name, offset in _FLAGS.items() if name in values)
    if Measure.FABRIC_MISCONFIGURED in values:
        configuration = int(values[Measure.FABRIC_MISCONFIGURED]) & 0b1111
        mask |= (configuration or _CONFIGURATION_IS_RIGHT) << _CONFIGURATION_OFFSET
    if Measure.FABRIC_UNHEALTHY not in values:
        return 0, mask
    if values[Measure.FABRIC_UNHEALTHY]:
        return _UNHEALTHY, mask
    return _LIMITED_CAPACITY if values.get(Measure.FABRIC_LIMITED) else _HEALTHY, mask
