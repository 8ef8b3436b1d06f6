"""Turns the result of applying objects into a condition."""

from dataclasses import replace

from gpuyard.controller.framework.apply import ApplyResult
from gpuyard.controller.framework.conditions import ConditionResult


def condition_after_apply(
    planned: ConditionResult | None, applied: ApplyResult, *, accepts_foreign: bool = False
) -> ConditionResult | None:
    """Return the `planned` condition, unless an object could not be written.

    With `accepts_foreign`, somebody else's object of a wanted name is only mentioned, and is no error.
    """
    if applied.failures:
        return ConditionResult("False", "ApplyFailed", "; ".join(applied.failures))
    if not (planned and applied.foreign):
        return planned
    message = f"this is left alone, because gpuyard did not make it: {', '.join(applied.foreign)}"
    if accepts_foreign:
        return replace(planned, message=f"{planned.message}; {message}")
    if planned.is_error:
        message += f"; {planned.message}"
    return ConditionResult("False", "NameTaken", message)
