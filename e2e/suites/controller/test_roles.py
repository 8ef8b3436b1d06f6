"""Checks with the API server that each role may do what the page on security says, and no more."""

import json

import pytest

from e2e.sandbox.waiting import NotYet, until
from gpuyard.api.errors import GpuyardError

# Each action is a verb, a resource with its group, and a namespace unless it applies to all.
ALLOWED = {
    "gpuyard-agent": (
        *("list pods", "get resourceclaims.resource.k8s.io", "list nodes", "list physicalgpus.gpuyard.dev"),
        *("create events kube-system", "create events default"),
    ),
    "gpuyard-controller": (
        *("create daemonsets.apps gpuyard", "create pods gpuyard", "get secrets gpuyard", "patch nodes"),
        *("create pods/eviction", "list pods", "create deviceclasses.resource.k8s.io"),
    ),
    "gpuyard-metrics-reader": ("get physicalgpus/metrics.gpuyard.dev",),
    "gpuyard-metrics-proxy": ("create tokenreviews.authentication.k8s.io",),
    "gpuyard-tenant": ("list resourceslices.resource.k8s.io", "list physicalgpus.gpuyard.dev", "list nodes"),
    "gpuyard-on-call": ("create gpucordons.gpuyard.dev", "list pods"),
    "gpuyard-maintainer": ("patch gpudrivers.gpuyard.dev", "patch nodes"),
}
NOBODY = (
    *("get secrets default", "list secrets gpuyard", "create pods default", "delete pods default"),
    *("create pods/exec gpuyard", "create pods/portforward gpuyard", "get nodes/proxy", "delete nodes"),
    *(
        "create clusterrolebindings.rbac.authorization.k8s.io",
        "create rolebindings.rbac.authorization.k8s.io gpuyard",
    ),
    *(
        "delete validatingadmissionpolicies.admissionregistration.k8s.io",
        "create serviceaccounts/token default",
    ),
    *("patch customresourcedefinitions.apiextensions.k8s.io", "patch namespaces", "get configmaps default"),
)
WRITES = ("create pods gpuyard", "create pods/eviction", "patch nodes", "create gpucordons.gpuyard.dev")
DENIED = {
    "gpuyard-agent": (
        *WRITES,
        *("patch nodes/status", "get secrets gpuyard", "get physicalgpus/journal.gpuyard.dev"),
        *(
            "create serviceaccounts/token gpuyard",
            "patch clusterpolicies.gpuyard.dev",
            "patch events default",
            "delete events default",
            "list events default",
        ),
    ),
    "gpuyard-controller": (
        *("create resourceslices.resource.k8s.io", "create daemonsets.apps default"),
        "patch resourceclaims/status.resource.k8s.io default",
    ),
    "gpuyard-monitor": (*WRITES, "list pods", "list nodes"),
    "gpuyard-metrics-reader": (
        *(*WRITES, "list pods", "list nodes", "get nodes/metrics"),
        *("get physicalgpus.gpuyard.dev", "get physicalgpus/journal.gpuyard.dev"),
    ),
    "gpuyard-metrics-proxy": (*WRITES, "list pods", "list nodes", "get physicalgpus/metrics.gpuyard.dev"),
    "gpuyard-tenant": (
        *WRITES,
        "get physicalgpus/metrics.gpuyard.dev",
        "list pods",
        "list resourceclaims.resource.k8s.io",
        "list gpucordons.gpuyard.dev",
    ),
    "gpuyard-on-call": (*WRITES[:3], "patch clusterpolicies.gpuyard.dev", "patch gpudrivers.gpuyard.dev"),
    "gpuyard-maintainer": WRITES[:2],
}
PEOPLE = ("gpuyard-tenant", "gpuyard-on-call", "gpuyard-maintainer")


@pytest.mark.parametrize("who", DENIED)
def test_each_role_allows_only_its_own_work(cluster, who):
    user = who if who in PEOPLE else f"system:serviceaccount:gpuyard:{who}"
    if who in PEOPLE:
        cluster.kubectl("create", "clusterrolebinding", f"as-{who}", f"--clusterrole={who}", f"--user={who}")

    def may(action):
        verb, what, *namespace = action.split()
        name, _, group = what.partition(".")
        resource, _, part = name.partition("/")
        asked = {
            "verb": verb,
            "group": group,
            "resource": resource,
            "subresource": part,
            "namespace": "".join(namespace),
        }
        review = {"spec": {"user": user, "groups": ["system:authenticated"], "resourceAttributes": asked}}
        return cluster.api.create("/apis/authorization.k8s.io/v1/subjectaccessreviews", review)["status"][
            "allowed"
        ]

    until("its rights", lambda: all(map(may, ALLOWED.get(who, ()))))
    assert list(filter(may, (*NOBODY, *DENIED[who]))) == []


def test_only_those_who_may_end_a_cordon_may_tolerate_its_taint(cluster):
    api = cluster.api
    rbac = "/apis/rbac.authorization.k8s.io/v1"
    rule = {"apiGroups": ["resource.k8s.io"], "resources": ["resourceclaims", "resourceclaimtemplates"]}
    api.create(
        f"{rbac}/clusterroles", {"metadata": {"name": "claims"}, "rules": [rule | {"verbs": ["create"]}]}
    )
    for role, users in (("claims", ["team", "engineer"]), ("gpuyard-on-call", ["engineer"])):
        api.create(
            f"{rbac}/clusterrolebindings",
            {
                "metadata": {"name": f"tolerations-{role}"},
                "roleRef": {"kind": "ClusterRole", "name": role},
                "subjects": [{"kind": "User", "name": user} for user in users],
            },
        )

    def may(user, toleration, device_class="gpu.nvidia.com", *, template=False):
        form = {"deviceClassName": device_class, "tolerations": [{"operator": "Exists", **toleration}]}
        request = {"firstAvailable": [{"name": "a", **form}]} if template else {"exactly": form}
        spec = {"devices": {"requests": [{"name": "gpu", **request}]}}
        body = {
            "apiVersion": "resource.k8s.io/v1",
            "kind": "ResourceClaimTemplate" if template else "ResourceClaim",
            "metadata": {"name": "tolerant", "namespace": "default"},
            "spec": {"spec": spec} if template else spec,
        }
        try:
            flags = "--dry-run=server", "--validate=false", f"--as={user}"
            cluster.kubectl("create", "--filename=-", *flags, input=json.dumps(body))
        except GpuyardError as error:
            if "needs the role gpuyard-on-call" not in str(error):
                raise NotYet(error) from None
            return False
        return True

    cordoned = {"key": "gpuyard.dev/cordoned"}
    until("the roles and the policy", lambda: may("engineer", cordoned) and not may("team", cordoned))
    assert not may("team", {}, "gold.class.gpuyard.dev", template=True)
    assert may("team", {"key": "example.com/reserved"})
    assert may("team", {}, "nic.example.com")


def test_a_tenant_may_annotate_its_pod_but_not_with_its_gpus(cluster):
    kubectl = cluster.kubectl
    path = "/api/v1/namespaces/default/pods"
    kubectl("create", "role", "pod-editor", "--verb=create,get,patch", "--resource=pods")
    kubectl("create", "rolebinding", "pod-editor", "--role=pod-editor", "--user=owner")
    spec = {"containers": [{"name": "main", "image": "none"}]}
    metadata = {"name": "annotated", "annotations": {"dgxc.nvidia.com/devices": "{}"}}
    until("the pod", lambda: cluster.api.create(path, {"metadata": metadata, "spec": spec}))

    def refusal(*arguments):
        try:
            kubectl("annotate", "pod/annotated", "--overwrite", "--dry-run=server", *arguments)
        except GpuyardError as error:
            return str(error)
        return ""

    try:
        until("the role", lambda: not refusal("--as=owner", "team=vision"))
        for edit in ("dgxc.nvidia.com/devices=other", "dgxc.nvidia.com/devices-"):
            assert "only its node's agent sets it" in refusal("--as=owner", edit)
        assert not refusal("dgxc.nvidia.com/devices=other")
    finally:
        cluster.api.delete(f"{path}/annotated")
