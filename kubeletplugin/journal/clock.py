"""The journal's clock, which a step of the node's clock does not move.

It runs with the time since boot. It is set anew only when the controller's clock shows that it is wrong.
"""

import time
from dataclasses import dataclass, replace
from pathlib import Path

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.journal import CLOCK_SKEW_SECONDS, CLOCK_STEP_SECONDS
from gpuyard.vendors.hardware.host import read_text

# The path is not under the host's root, since it must be that of the kernel which gives the time since boot.
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def uptime() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def boot_id() -> str:
    return read_text(_BOOT_ID) or ""


@dataclass(frozen=True)
class ClockSetting:
    """The journal stores this, so that the next agent of the same boot has the same clock."""

    boot: str
    offset: float
    """The time is this much more than the time since boot."""
    since: float = 0
    """The journal's times after this one were read from a clock with this setting."""
    confirmed: bool = False
    """Whether the controller's clock has agreed with it."""


@dataclass(frozen=True)
class ClockCorrection:
    setting: ClockSetting
    seconds: float
    """The clock goes forward by this much, which may be negative."""
    moves_past: bool
    """Whether the times after `setting.since` were wrong too. If not, the clock skips ahead."""

    def corrected(self, moment: float) -> float:
        since = self.setting.since
        return max(moment + self.seconds, since) if self.moves_past and moment > since else moment


class JournalClock:
    def __init__(self) -> None:
        self.setting = ClockSetting(boot_id(), time.time() - uptime())
        self._last_skew: float | None = None

    def now(self) -> float:
        return self.setting.offset + uptime()

    def resume(self, stored: ClockSetting | None, last_entry: float) -> None:
        """Go on from the journal's last time, which is 0 if the journal is empty."""
        if stored and stored.boot == self.setting.boot:
            self.setting = stored
            return
        offset = time.time() - uptime()
        # A node may boot with its clock behind, and no entry may then end before it began.
        if stored:
            offset = max(offset, last_entry)
        self.setting = ClockSetting(self.setting.boot, max(offset, last_entry - uptime()), last_entry)

    def correction(self, reference: float) -> ClockCorrection | None:
        """Compare the clock with the node's own and with `reference`, which is the controller's."""
        now, setting, last_skew = self.now(), self.setting, self._last_skew
        step, skew, self._last_skew = time.time() - now, reference - now, None
        if abs(step) > CLOCK_STEP_SECONDS and abs(skew - step) < min(abs(skew), CLOCK_SKEW_SECONDS):
            return self._by(step)
        if setting.confirmed:
            return None
        if abs(skew) <= CLOCK_SKEW_SECONDS:
            return ClockCorrection(replace(setting, confirmed=True), 0, moves_past=False)
        # The request may have waited for an agent that was paused, so a second one must show the same.
        if last_skew is None or abs(skew - last_skew) > CLOCK_STEP_SECONDS:
            self._last_skew = skew
            raise GpuyardError(f"the node's clock is {-skew:+.0f} s from the controller's; ask again")
        return self._by(skew)

    def _by(self, seconds: float) -> ClockCorrection:
        now, before = self.now(), self.setting
        after = replace(before, offset=before.offset + seconds, confirmed=True)
        if before.confirmed and seconds > 0:  # The machine may have been frozen, so the past may be right.
            return ClockCorrection(replace(after, since=now), seconds, moves_past=False)
        # No entry may be left in the future.
        since = before.since if before.since <= now + seconds else 0
        return ClockCorrection(replace(after, since=since), seconds, moves_past=True)
