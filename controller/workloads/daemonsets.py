"""Reads the DaemonSets that the controller has created."""

from gpuyard.kube.objects import DaemonSet

_RESTARTED_AT = "kubectl.kubernetes.io/restartedAt"


def pod_counts(daemon_set: DaemonSet | None) -> dict[str, int]:
    """Return how many pods are `desired`, `ready` and `updated`."""
    status = daemon_set.get("status", {}) if daemon_set else {}
    return {
        "desired": status.get("desiredNumberScheduled", 0),
        "ready": status.get("numberReady", 0),
        "updated": status.get("updatedNumberScheduled", 0),
    }


def restart_annotation(daemon_set: DaemonSet | None) -> dict[str, str]:
    """Return the pod annotation that `kubectl rollout restart` has set, so that it is not undone as drift."""
    annotations = daemon_set["spec"]["template"]["metadata"].get("annotations", {}) if daemon_set else {}
    return {key: value for key, value in annotations.items() if key == _RESTARTED_AT}
