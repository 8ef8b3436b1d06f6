"""A pod for each claim that asks for MPS, if the policy allows that. The agent tells it what to run.

It is a DaemonSet for one node: that comes back if it is deleted, and no drain takes it from its clients.
Its GPUs, the driver and its folders come through a claim of its own, which `mps_allocator` allocates.
"""

from collections.abc import Mapping

from gpuyard.api.json_types import Json
from gpuyard.api.labels import MANAGED_BY, PART_LABEL
from gpuyard.api.modes import Mode
from gpuyard.controller.clusterpolicy.component import WAITING_FOR_CACHE, Component, Plan
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.controller.workloads.pods import NO_ACCESS_ACCOUNT, pull_secrets
from gpuyard.domain.device_config import MPS_NOT_ALLOWED, MPS_POD_FOLDER
from gpuyard.kube import kinds
from gpuyard.kube.pods import affinity_for_node

NAME = "gpuyard-mps"
REQUEST = "gpus"
# No taint may take the daemon from clients that tolerate it.
TOLERATIONS = [{"operator": "Exists", "effect": effect} for effect in ("NoSchedule", "NoExecute")]

_PART = "mps"
_NAME_LABEL, _INSTANCE_LABEL = "app.kubernetes.io/name", "app.kubernetes.io/instance"
_ABSENT_CLASS = "mps-daemon.gpuyard.dev"
_SECURITY = {
    # The control daemon starts each server as the user of its first client, and signals it later.
    "runAsUser": 0,
    "runAsGroup": 0,
    "capabilities": {"drop": ["ALL"], "add": ["KILL", "SETUID"]},
    "allowPrivilegeEscalation": False,
    "readOnlyRootFilesystem": True,
    "seccompProfile": {"type": "RuntimeDefault"},
    # Where SELinux is enforced, the default type may not write to the folders that the agent makes.
    "seLinuxOptions": {"type": "spc_t"},
}


def served_uid(labels: Mapping[str, str]) -> str | None:
    """Returns the UID of the tenant's claim, if these labels are those of one of its MPS objects."""
    return labels.get(_INSTANCE_LABEL) if labels.get(_NAME_LABEL) == NAME else None


def plan(snapshot: Snapshot) -> Plan:
    if snapshot.mps_claims is None:
        return WAITING_FOR_CACHE
    running = {item["metadata"]["name"] for item in snapshot.managed.get(kinds.DAEMON_SET, ())}
    drivers = {dialect.driver for dialect in snapshot.profiles}
    ours = {name for name, node in snapshot.nodes.items() if snapshot.mode_of(node) is Mode.DRA}
    objects, refused = list[Json](), 0
    for uid, driver, node in sorted(snapshot.mps_claims):
        # On other nodes, a vendor's driver makes its own.
        is_ours = driver in drivers and node in ours
        # One that runs stays, whatever the policy or its node's mode has become.
        if f"{NAME}-{uid}" in running or (is_ours and snapshot.spec.nvidia.allow_mps):
            objects += [_claim_template(snapshot, uid), _daemon_set(snapshot, uid, node)]
        elif is_ours:
            refused += 1
    if refused:  # That is the policy at work, so a tenant cannot put the policy into error with it.
        message = f"claims that get no MPS daemon: {refused}; {MPS_NOT_ALLOWED}"
        return Plan(objects, ConditionResult("False", "NotAllowed", message, transient=True))
    return Plan(objects, ConditionResult("True", "Applied", "claims have MPS daemons") if objects else None)


def _labels(uid: str) -> dict[str, str]:
    return {_NAME_LABEL: NAME, _INSTANCE_LABEL: uid}


def _claim_template(snapshot: Snapshot, uid: str) -> Json:
    request = {"name": REQUEST, "exactly": {"deviceClassName": _ABSENT_CLASS, "tolerations": TOLERATIONS}}
    claim = {"metadata": {"labels": _labels(uid) | MANAGED_BY}, "spec": {"devices": {"requests": [request]}}}
    return kinds.RESOURCE_CLAIM_TEMPLATE.manifest(
        f"{NAME}-{uid}", snapshot.installation.namespace, claim, _labels(uid) | {PART_LABEL: _PART}
    )


def _daemon_set(snapshot: Snapshot, uid: str, node: str) -> Json:
    spec = {
        "selector": {"matchLabels": _labels(uid)},
        "updateStrategy": {"type": "OnDelete"},  # A restart would end its clients' work.
        "template": {"metadata": {"labels": _labels(uid)}, "spec": _pod(snapshot, uid, node)},
    }
    return kinds.DAEMON_SET.manifest(
        f"{NAME}-{uid}", snapshot.installation.namespace, spec, _labels(uid) | {PART_LABEL: _PART}
    )


def _pod(snapshot: Snapshot, uid: str, node: str) -> Json:
    installation = snapshot.installation
    container = {
        "name": "mps",
        "image": installation.image,
        "imagePullPolicy": installation.pull_policy,
        "args": ["mps", MPS_POD_FOLDER, "--dev=/dev"],
        "resources": {"claims": [{"name": REQUEST}]},
        "securityContext": _SECURITY,
        "volumeMounts": [{"name": "tmp", "mountPath": "/tmp"}],
    }
    return {
        "serviceAccountName": NO_ACCESS_ACCOUNT,
        "automountServiceAccountToken": False,
        "priorityClassName": installation.priority_class,
        "imagePullSecrets": pull_secrets(snapshot.spec, installation),
        # The control daemon detaches itself, so the pod's pause process has to reap it.
        "shareProcessNamespace": True,
        "resourceClaims": [{"name": REQUEST, "resourceClaimTemplateName": f"{NAME}-{uid}"}],
        "containers": [container],
        "volumes": [{"name": "tmp", "emptyDir": {"sizeLimit": "16Mi"}}],
        "tolerations": [{"operator": "Exists"}],
        "affinity": affinity_for_node(node),
    }


COMPONENT = Component("MPSReady", [kinds.RESOURCE_CLAIM_TEMPLATE, kinds.DAEMON_SET], plan, part=_PART)
