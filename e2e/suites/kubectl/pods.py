"""Creates pods that go wherever the scheduler puts them, and waits for its decision."""

from e2e.sandbox.kubeapi import claims, pods
from e2e.sandbox.waiting import until


def submit(env, name, *requests, constraints=(), limits=None, labels=None, **fields):
    main = {"name": "main", "image": "busybox:1.37", "resources": {"limits": limits or {}}}
    if requests:
        spec = {"devices": {"requests": list(requests), "constraints": list(constraints)}}
        env.api.create(claims("default"), {"metadata": {"name": name}, "spec": spec})
        fields["resourceClaims"] = [{"name": "gpu", "resourceClaimName": name}]
    metadata = {"name": name, "labels": labels or {}}
    return env.api.create(pods("default"), {"metadata": metadata, "spec": {"containers": [main], **fields}})


def wait_placed(env, name):
    until(f"{name} to be placed", lambda: env.api.get(f"{pods('default')}/{name}")["spec"].get("nodeName"))


def is_held(env, name):
    """Wait for the scheduler's decision on the pod, and say whether it is unschedulable."""

    def decision():
        found = env.api.get(f"{pods('default')}/{name}")["status"].get("conditions", ())
        return next((condition["status"] for condition in found if condition["type"] == "PodScheduled"), None)

    return until(f"a decision on {name}", decision) == "False"


def remove(env, name):
    env.api.delete(f"{pods('default')}/{name}", gracePeriodSeconds="0")
    path = f"{claims('default')}/{name}"
    env.api.delete(path)
    until(f"the claim {name} to go", lambda: not env.api.exists(path))
