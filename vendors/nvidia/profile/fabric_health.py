"""Decodes the `healthSummary` and the `healthMask` that NVML gives for a GPU's NVLink fabric."""

from gpuyard.domain.telemetry import Measure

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
    if 0 < summary <= _LIMITED_CAPACITY:
        values[Measure.FABRIC_UNHEALTHY] = int(summary == _UNHEALTHY)
        values[Measure.FABRIC_LIMITED] = int(summary == _LIMITED_CAPACITY)
    return values
