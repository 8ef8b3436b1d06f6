"""Checks a GPU's memory for repairs that wait for a reset, and for wear."""

from gpuyard.api.health import Action, Severity
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.health import Finding
from gpuyard.domain.telemetry import Measure, Sample
from gpuyard.kubeletplugin.health.checks.state import UNDECIDED, CheckState, Verdict

# These are DCGM's limits.
REMAPPED_ROWS_LIMIT = 512
RETIRED_PAGES_LIMIT = 63

_PENDING = {
    Measure.REMAP_PENDING: "the remapping of a row is pending",
    Measure.RETIREMENT_PENDING: "the retirement of a page is pending",
    Measure.REPAIR_PENDING: "the repair of a memory channel or of a group of cores (TPC) is pending",
}
# For each kind of wear: the measures that add up to it, its limit, and the evidence.
_WEAR = {
    "rows": (
        (Measure.ROWS_REMAPPED_UNCORRECTED,),
        REMAPPED_ROWS_LIMIT,
        "{count:.0f} rows are remapped for uncorrectable errors, and the limit is {limit}",
    ),
    "pages": (
        (Measure.PAGES_RETIRED_CORRECTED, Measure.PAGES_RETIRED_UNCORRECTED),
        RETIRED_PAGES_LIMIT,
        "{count:.0f} pages are retired, and the limit is {limit}",
    ),
    "sram": (
        (Measure.SRAM_THRESHOLD_EXCEEDED,),
        1,
        "its uncorrectable SRAM errors have exceeded the driver's threshold",
    ),
}


def pending_repair(_gpu: Gpu, sample: Sample, state: CheckState) -> Verdict:
    known = [name for name in _PENDING if name in sample.values]
    if pending := [_PENDING[name] for name in known if state.exceeds_accepted(name, sample.values[name])]:
        return Finding(
            Severity.WARNING, Action.RESET, "a repair waits for its next reset", "; ".join(pending)
        )
    return None if known else UNDECIDED


def wear(_gpu: Gpu, sample: Sample, state: CheckState) -> Verdict:
    verdict: Verdict = UNDECIDED
    worn = []
    for name, (measures, limit, evidence) in _WEAR.items():
        if counts := [sample.values[measure] for measure in measures if measure in sample.values]:
            verdict = None
            count = sum(counts)
            if state.exceeds_accepted(name, count if count >= limit else 0):
                worn.append(evidence.format(count=count, limit=limit))
    return (
        Finding(Severity.WARNING, Action.REPLACE, "its memory is worn", "; ".join(worn)) if worn else verdict
    )
