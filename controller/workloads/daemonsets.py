from gpuyard.api.json_types import Json

RESTARTED_AT = "kubectl.kubernetes.io/restartedAt"


def pod_counts(daemon_set: Json | None) -> dict[str, int]:
    status = (daemon_set or {}).get("status", {})
    keys = {"desired": "desiredNumberScheduled", "ready": "numberReady", "updated": "updatedNumberScheduled"}
    return {name: status.get(key, 0) for name, key in keys.items()}
