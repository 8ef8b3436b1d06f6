"""When a vendor's exporter is restarted for a GPU that has come back."""

import pytest

from gpuyard.controller.clusterpolicy import exporter_restarts
from tests.controller.clusterpolicy.builders import snapshot, spec


@pytest.mark.parametrize(("setting", "after_a_return"), [("OnRecoveredDevice", False), ("Always", True)])
def test_a_restart_is_for_a_gpu_that_the_pod_lacks_or_for_one_that_returned(setting, after_a_return):
    policy = spec(resourceMonitoring=True, xpu={"image": "xpumd", "restartOnDeviceRecovery": setting})
    mode = snapshot(policy).exporters["intel"].settings.restart_on_device_recovery
    state = exporter_restarts.RestartState()
    restarts = [state.wants_restart("pod", {"a"}, usable, mode) for usable in ("a", "", "a", "ab")]
    assert restarts == [False, False, after_a_return, True]
    assert not state.wants_restart("next", {"a", "b"}, "ab", mode)


def test_at_most_three_exporters_restart_at_once():
    restarting = [exporter_restarts.RestartState(restarted_at=0, restarting=True) for _ in range(3)]
    assert exporter_restarts.RestartState().may_restart(restarting[:2], now=10)
    assert not exporter_restarts.RestartState().may_restart(restarting, now=10)


def test_the_restarts_of_one_exporter_are_two_minutes_apart():
    assert not exporter_restarts.RestartState(restarted_at=0).may_restart([], now=119)
    assert exporter_restarts.RestartState(restarted_at=0).may_restart([], now=120)


def test_restarting_is_given_up_after_three_attempts():
    assert exporter_restarts.RestartState(attempts=2).may_restart([], now=0)
    assert not exporter_restarts.RestartState(attempts=3).may_restart([], now=0)
