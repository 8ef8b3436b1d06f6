"""The component that runs an MPS daemon for each claim that requests one, if the policy allows that.

Each daemon is a DaemonSet for one node, so that its pod comes back if it is deleted and no drain takes it
from its clients. The agent tells the pod what to run. The pod gets its GPUs, the driver and its directories
through a claim of its own, which `mps_allocator` allocates.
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
from gpuyard.kube.claims import TOLERATE_EVERY_TAINT
from gpuyard.kube.pods import affinity_for_node
from gpuyard.vendors.registry import vendor_settings

NAME = "gpuyard-mps"
REQUEST = "gpus"

_PART = "mps"
_NAME_LABEL = "app.kubernetes.io/name"
_INSTANCE_LABEL = "app.kubernetes.io/instance"
_ABSENT_CLASS = "mps-daemon.gpuyard.dev"
_SECURITY_CONTEXT = {
    # The control daemon starts each server as the user of its first client, and signals it later.
    "runAsUser": 0,
    "runAsGroup": 0,
    "capabilities": {"drop": ["ALL"], "add": ["KILL", "SETUID"]},
    "allowPrivilegeEscalation": False,
    "readOnlyRootFilesystem": True,
    "seccompProfile": {"type": "RuntimeDefault"},
    # Where SELinux is enforced, the default type may not write to the directories that the agent creates.
    "seLinuxOptions": {"type": "spc_t"},
}


def served_uid(labels: Mapping[str, str]) -> str | None:
    """Return the UID of the workload's claim, if these are the labels of one of its MPS objects."""
    return labels.get(_INSTANCE_LABEL) if labels.get(_NAME_LABEL) == NAME else None


def plan(snapshot: Snapshot) -> Plan:
    if snapshot.mps_claims is None:
        return WAITING_FOR_CACHE
    running = {item["metadata"]["name"] for item in snapshot.objects(kinds.DAEMON_SET)}
    settings = vendor_settings(snapshot.spec)
    allowed_by_driver = {profile.driver: settings[profile.vendor].allow_mps for profile in snapshot.profiles}
    objects: list[Json] = []
    refused = 0
    for uid, driver, node_name in sorted(snapshot.mps_claims):
        node = snapshot.nodes.get(node_name)
        # On a node in another mode, the vendor's own DRA driver runs the daemon.
        is_ours = driver in allowed_by_driver and node and snapshot.mode_of(node) is Mode.DRA
        # A daemon that is running stays, whatever the policy or its node's mode has become.
        if f"{NAME}-{uid}" in running or (is_ours and allowed_by_driver[driver]):
            objects += [_claim_template(snapshot, uid), _daemon_set(snapshot, uid, node_name)]
        elif is_ours:
            refused += 1
    if refused:
        # This is no error, or any workload could put the policy into error by requesting MPS.
        message = f"no MPS daemon runs for {refused} of the claims that request one: {MPS_NOT_ALLOWED}"
        return Plan(objects, ConditionResult("False", "NotAllowed", message, transient=True))
    if not objects:
        return Plan()
    return Plan(objects, ConditionResult("True", "Applied", "each claim that requests MPS has its daemon"))


def _labels(uid: str) -> dict[str, str]:
    return {_NAME_LABEL: NAME, _INSTANCE_LABEL: uid}


def _claim_template(snapshot: Snapshot, uid: str) -> Json:
    # No device taint may take the daemon away from clients that tolerate the taint.
    exactly = {"deviceClassName": _ABSENT_CLASS, "tolerations": TOLERATE_EVERY_TAINT}
    request = {"name": REQUEST, "exactly": exactly}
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
        "securityContext": _SECURITY_CONTEXT,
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
