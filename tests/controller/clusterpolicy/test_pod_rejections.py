"""Which Events show that a DaemonSet's pods are being rejected."""

from gpuyard.controller.clusterpolicy.pod_rejections import PodRejection, last_rejection, with_rejections
from gpuyard.controller.framework.conditions import ConditionResult


def test_an_outdated_rejection_does_not_count():
    def event(reason, second, uid="now"):
        when = f"2026-01-01T00:00:0{second}Z"
        return {"involvedObject": {"uid": uid}, "reason": reason, "lastTimestamp": when, "message": "denied"}

    daemon_set = {"metadata": {"uid": "now", "name": "gpuyard-agent"}}
    rejected = event("FailedCreate", 2)
    made = event("SuccessfulCreate", 2)
    assert last_rejection(daemon_set, [rejected, made]) == PodRejection(daemon_set, "denied")
    assert last_rejection(daemon_set, [rejected, event("SuccessfulCreate", 3)]) is None
    assert last_rejection(daemon_set, [event("FailedCreate", 4, "earlier")]) is None


def test_a_more_exact_error_keeps_its_reason():
    rejection = PodRejection({"metadata": {"name": "gpuyard-agent"}}, "denied")
    result = with_rejections(ConditionResult("False", "PodSecurity", "the level is restricted"), [rejection])
    assert result.reason == "PodSecurity"
    assert result.message.endswith("denied")
