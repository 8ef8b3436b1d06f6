"""Pods that go wherever the scheduler puts them."""

from e2e.sandbox.kubeapi import claims, pods
from e2e.sandbox.waiting import until


def submit(site, name, *requests, constraints=(), limits=None, labels=None, **fields):
    main = {"name": "main", "image": "busybox:1.37", "resources": {"limits": limits or {}}}
    if requests:
        spec = {"devices": {"requests": list(requests), "constraints": list(constraints)}}
        site.api.create(claims("default"), {"metadata": {"name": name}, "spec": spec})
        fields["resourceClaims"] = [{"name": "gpu", "resourceClaimName": name}]
    metadata = {"name": name, "labels": labels or {}}
    return site.api.create(pods("default"), {"metadata": metadata, "spec": {"containers": [main], **fields}})


def wait_placed(site, name):
    until(f"{name} to be placed", lambda: site.api.get(f"{pods('default')}/{name}")["spec"].get("nodeName"))


def is_held(site, name):
    """Once the scheduler has said either."""

    def verdict():
        found = site.api.get(f"{pods('default')}/{name}")["status"].get("conditions", ())
        return next((own["status"] for own in found if own["type"] == "PodScheduled"), None)

    return until(f"a verdict on {name}", verdict) == "False"


def remove(site, name):
    site.api.delete(f"{pods('default')}/{name}", gracePeriodSeconds="0")
    site.api.delete(path := f"{claims('default')}/{name}")
    until(f"the claim {name} to go", lambda: not site.api.exists(path))
