"""Computes a GPU's own temperature limits, from either of the ways in which NVIDIA's driver reports them."""

from gpuyard.domain.telemetry import Measure

# In place of an absolute threshold, a GPU may give 0, or an offset from its T.Limit.
_PLAUSIBLE = range(50, 151)


def limits(
    *,
    celsius: float | None,
    margin: float | None,
    slowdown_margin: float | None,
    slowdown: float | None,
    memory_maximum: float | None,
) -> dict[Measure, float]:
    """Return the limits in °C.

    Older GPUs report absolute thresholds. Since Ada, a GPU reports its `margin` to a reference temperature
    (T.Limit), and the margin at which it slows down.
    """
    absolute = {Measure.CORE_TEMPERATURE_LIMIT: slowdown, Measure.MEMORY_TEMPERATURE_LIMIT: memory_maximum}
    found = {name: limit for name, limit in absolute.items() if limit and int(limit) in _PLAUSIBLE}
    if celsius is not None and margin is not None and slowdown_margin is not None:
        found[Measure.CORE_TEMPERATURE_LIMIT] = celsius + margin - slowdown_margin
    return found
