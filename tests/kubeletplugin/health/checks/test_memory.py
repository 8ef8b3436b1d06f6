"""When pending repairs and worn memory are findings."""

import pytest

from gpuyard.api.health import Action, FaultKind
from tests.support.checked_gpu import CheckedGpu

PENDING, WORN = FaultKind.REMAP_PENDING, FaultKind.MEMORY_WORN


@pytest.mark.parametrize("measure", ["remap_pending", "retirement_pending", "repair_pending"])
def test_a_pending_repair_asks_for_a_reset_until_it_is_done(measure):
    gpu = CheckedGpu()
    assert gpu.check(**{measure: 1}) == {PENDING}
    assert gpu.findings[PENDING].action is Action.RESET
    assert gpu.check() == {PENDING}
    assert gpu.check(**{measure: 0}) == set()


@pytest.mark.parametrize(
    ("sound", "worn"),
    [
        (
            {"rows_remapped_uncorrected": 511, "rows_remapped_corrected": 600},
            {"rows_remapped_uncorrected": 512},
        ),
        ({"pages_retired_corrected": 62}, {"pages_retired_corrected": 60, "pages_retired_uncorrected": 3}),
        ({"sram_threshold_exceeded": 0}, {"sram_threshold_exceeded": 1}),
    ],
)
def test_memory_is_worn_from_its_limit_on(sound, worn):
    gpu = CheckedGpu()
    assert gpu.check(**sound) == set()
    assert gpu.check(**worn) == {WORN}
    assert gpu.findings[WORN].action is Action.REPLACE


def test_cleared_wear_warns_again_when_it_grows():
    gpu = CheckedGpu()
    gpu.check(rows_remapped_uncorrected=520)
    gpu.clear(WORN)
    assert gpu.check(rows_remapped_uncorrected=520) == set()
    assert gpu.check(rows_remapped_uncorrected=521) == {WORN}
