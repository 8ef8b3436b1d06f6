"""The journal's clock, which does not move when the node's wall clock is stepped.

It runs with the time since boot, so that a step changes no pod's GPU-hours. It is corrected only when the
controller's clock shows that it is wrong.
"""

import time
from dataclasses import dataclass, replace

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.journal import CLOCK_SKEW_SECONDS, CLOCK_STEP_SECONDS
from gpuyard.kubeletplugin.storage.machine_identity import boot_id


def uptime() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


@dataclass(frozen=True)
class ClockSetting:
    """The journal stores this, so that the next agent in the same boot has the same clock."""

    boot: str
    offset: float
    """The journal's time is the time since boot plus this."""
    since: float = 0
    """The journal's times after this one were read from a clock with this setting."""
    confirmed: bool = False
    """Whether the controller's clock has agreed with this setting."""


@dataclass(frozen=True)
class ClockCorrection:
    setting: ClockSetting
    seconds: float
    """The clock goes forward by this much, which may be negative."""
    moves_past: bool
    """Whether the times recorded after `setting.since` were wrong too. If not, the clock skips ahead."""

    def corrected(self, moment: float) -> float:
        """Return what a time that was recorded before this correction should have been."""
        since = self.setting.since
        if self.moves_past and moment > since:
            return max(moment + self.seconds, since)
        return moment


class JournalClock:
    def __init__(self) -> None:
        # The boot ID must come from the kernel that gives the time since boot, and not from the host's root.
        self.setting = ClockSetting(boot_id() or "", time.time() - uptime())
        self._last_skew: float | None = None

    def now(self) -> float:
        return self.setting.offset + uptime()

    def resume(self, stored: ClockSetting | None, last_entry: float) -> None:
        """Continue from the journal's last time, which is 0 if the journal is empty."""
        if stored and stored.boot == self.setting.boot:
            self.setting = stored
            return
        offset = time.time() - uptime()
        # A node may boot with its clock behind, and no entry may then end before it began.
        if stored:
            offset = max(offset, last_entry)
        self.setting = ClockSetting(self.setting.boot, max(offset, last_entry - uptime()), last_entry)

    def correction(self, controller_time: float) -> ClockCorrection | None:
        """Compare this clock with the node's wall clock and the controller's, and return any correction."""
        now = self.now()
        step = time.time() - now
        skew = controller_time - now
        last_skew = self._last_skew
        self._last_skew = None
        controller_agrees_with_step = abs(skew - step) < min(abs(skew), CLOCK_SKEW_SECONDS)
        if abs(step) > CLOCK_STEP_SECONDS and controller_agrees_with_step:
            return self._correction_by(step)
        if self.setting.confirmed:
            return None
        if abs(skew) <= CLOCK_SKEW_SECONDS:
            return ClockCorrection(replace(self.setting, confirmed=True), 0, moves_past=False)
        # The request may have waited while the agent was paused, so a second one must show the same skew.
        if last_skew is None or abs(skew - last_skew) > CLOCK_STEP_SECONDS:
            self._last_skew = skew
            raise GpuyardError(f"the node's clock is {-skew:+.0f} s from the controller's; ask again")
        return self._correction_by(skew)

    def _correction_by(self, seconds: float) -> ClockCorrection:
        now = self.now()
        before = self.setting
        after = replace(before, offset=before.offset + seconds, confirmed=True)
        if before.confirmed and seconds > 0:
            # The machine may have been frozen for that long, so the times so far may be right.
            return ClockCorrection(replace(after, since=now), seconds, moves_past=False)
        # No entry may be left in the future.
        since = before.since if before.since <= now + seconds else 0
        return ClockCorrection(replace(after, since=since), seconds, moves_past=True)
