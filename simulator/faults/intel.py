"""What Intel's kernel drivers, xe and i915, log when a GPU hangs or is reset."""

from gpuyard.simulator.faults.injection import Injection
from gpuyard.simulator.kernel_log import INFO, NOTICE


def stop_responding(fault: Injection) -> None:
    fault.require(
        fault.card.driver != "i915", "is on i915, where a hang shows only in ioctls; those are not simulated"
    )
    fault.begin()


def time_out_job(fault: Injection) -> None:
    process = fault.process()
    if _is_on_xe(fault):
        pid, name = process or (-1, "no process")
        fault.log_as_driver("[drm] GT0: Engine reset: engine_class=ccs, logical_mask: 0x1, guc_id=6", INFO)
        job = f"seqno=4711, lrc_seqno=4711, guc_id=6, flags=0x0 in {name} [{pid}]"
        fault.log_as_driver(f"[drm] GT0: Timedout job: {job}", NOTICE)
    else:
        culprit = f", in {process[1]} [{process[0]}]" if process else ""
        fault.log_as_driver(f"[drm] GPU HANG: ecode 12:1:85dffffb{culprit}", INFO)
        fault.log_as_driver("[drm] Resetting rcs0 for stopped heartbeat on rcs0", NOTICE)


def reset(fault: Injection) -> None:
    _begin_reset(fault)
    if _is_on_xe(fault):
        fault.log_as_driver("[drm] GT0: reset done", INFO)


def fail_reset(fault: Injection) -> None:
    _begin_reset(fault)
    failure = "reset failed (-ETIMEDOUT)" if _is_on_xe(fault) else "Failed to reset chip"
    fault.log_as_driver(f"[drm] *ERROR* GT0: {failure}")


def wedge(fault: Injection) -> None:
    fault.require(fault.card.driver == "xe", "is not on xe; on i915, reset-failed leaves a GPU wedged")
    fault.log_as_driver(
        f"[drm] *ERROR* CRITICAL: Xe has declared device {fault.card.address} as wedged.\n"
        "IOCTLs and executions are blocked. Only a rebind may clear the failure"
    )


def _begin_reset(fault: Injection) -> None:
    if _is_on_xe(fault):
        fault.log_as_driver("[drm] GT0: reset started", INFO)
    else:
        fault.log_as_driver("[drm] GT0: Resetting chip for stopped heartbeat on rcs0", NOTICE)


def _is_on_xe(fault: Injection) -> bool:
    fault.require(
        fault.card.driver in ("xe", "i915"), f"is not on xe or i915, and only those log {fault.name}"
    )
    return fault.card.driver == "xe"
