"""The locations that can hold a copy of the history, and the pods through which we reach them."""

import hashlib
import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from gpuyard.api import history
from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.api.names import DOMAIN
from gpuyard.controller.config import HistoryBackup
from gpuyard.domain.text import url_host
from gpuyard.inventory.history.backup_server import digest
from gpuyard.kube.client import Client
from gpuyard.kube.conditions import conditions_by_type, is_condition_true
from gpuyard.kube.kinds import POD, is_terminating
from gpuyard.kube.objects import Container, Pod

NAME = "gpuyard-history-backup"
"""The name of the PersistentVolumeClaim, and the prefix of each backup pod's name."""
POD_START_SECONDS = 90
"""A backup pod that has not started in this time holds up neither recording nor an upgrade."""

_NAME_LABEL = "app.kubernetes.io/name"
_KEY_LABEL = f"{DOMAIN}/history-backup"
_IMAGE_GROUP = 65532
_MOUNT = "/backup"


@dataclass(frozen=True)
class BackupLocation:
    kind: Literal["claim", "node", "emptyDir"]
    name: str
    """The name of the claim, or of the node."""
    pod_uid: str = ""
    """The UID of the pod whose `emptyDir` it is."""

    def __str__(self) -> str:
        what = {"claim": "the claim", "node": "the node", "emptyDir": "the old controller's pod on"}
        return f"{what[self.kind]} {self.name}"


class BackupPods:
    """Each controller process has pods and a token of its own, so a former leader can write to no backup."""

    def __init__(self, client: Client, settings: HistoryBackup, namespace: str, controller: Pod) -> None:
        self.token = secrets.token_urlsafe(32)
        self._client = client
        self._settings = settings
        self._namespace = namespace
        self._controller = controller

    async def run_only(
        self, locations: Collection[BackupLocation]
    ) -> tuple[dict[BackupLocation, str], dict[BackupLocation, str]]:
        """Keep one pod for each of `locations`, and delete all other backup pods.

        Return the URL of each location that can be reached, and the reason for each that cannot.
        """
        wanted = {self._key(location): location for location in locations}
        running: dict[BackupLocation, Pod] = {}
        for pod in await self.pods_named(NAME):
            location = wanted.get(pod["metadata"]["labels"].get(_KEY_LABEL, ""))
            has_finished = pod["status"].get("phase") in ("Failed", "Succeeded")
            if location and location not in running and not has_finished:
                running[location] = pod
            else:
                path = POD.path(self._namespace, pod["metadata"]["name"])
                await self._client.delete(path, {"uid": pod["metadata"]["uid"]})
        urls = {}
        problems = {}
        for location in locations:
            try:
                if location not in running:
                    running[location] = await self._client.create(
                        POD.path(self._namespace), self.manifest(location)
                    )
                urls[location] = _url(running[location])
            except GpuyardError as error:
                problems[location] = str(error)
        return urls, problems

    async def pods_named(self, name: str) -> list[Pod]:
        """Return the pods with that `app.kubernetes.io/name` that are not terminating."""
        query = {"labelSelector": f"{_NAME_LABEL}={name}"}
        pods = await self._client.list_or_none(POD.path(self._namespace), query)
        return [pod for pod in pods or () if not is_terminating(pod)]

    def manifest(self, location: BackupLocation) -> Json:
        metadata = self._controller["metadata"]
        model = controller_container(self._controller)
        # A folder below the volume's root can be closed to the node's other users.
        folder = _MOUNT if location.kind == "emptyDir" else f"{_MOUNT}/store"
        container: Json = {
            "name": "backup",
            **_only(model, "image", "imagePullPolicy"),
            "args": ["history-backup", f"--backup-dir={folder}", f"--token-sha256={digest(self.token)}"],
            "resources": {**model.get("resources", {}), "requests": {"cpu": "1m", "memory": "64Mi"}},
            "readinessProbe": {"tcpSocket": {"port": history.BACKUP_PORT}, "periodSeconds": 1},
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "readOnlyRootFilesystem": True,
                "capabilities": {"drop": ["ALL"]},
            },
            "volumeMounts": [{"name": "backup", "mountPath": _MOUNT}],
        }
        owner = {"apiVersion": "v1", "kind": "Pod", "name": metadata["name"], "uid": metadata["uid"]}
        return {
            "metadata": {
                "generateName": f"{NAME}-",
                "labels": {_NAME_LABEL: NAME, _KEY_LABEL: self._key(location)},
                # With these two, the pod holds up neither `kubectl drain` nor the cluster autoscaler.
                "ownerReferences": [owner | {"controller": True}],
                "annotations": {"cluster-autoscaler.kubernetes.io/safe-to-evict": "true"},
            },
            "spec": {
                **_only(self._controller["spec"], "imagePullSecrets", "priorityClassName"),
                "serviceAccountName": "gpuyard-monitor",
                "automountServiceAccountToken": False,
                "terminationGracePeriodSeconds": 5,
                "containers": [container],
                **self._storage(location),
            },
        }

    def _storage(self, location: BackupLocation) -> Json:
        """Return the fields of the pod's spec that give its volume, its node and its user."""
        spec = self._controller["spec"]
        security = dict(spec.get("securityContext", {}))
        # OpenShift puts the user that it has assigned on the container.
        user = controller_container(self._controller).get("securityContext", {}).get("runAsUser")
        if user:
            security["runAsUser"] = user
        if location.kind == "claim":
            return {
                **_only(spec, "nodeSelector", "tolerations", "affinity"),
                "securityContext": {"fsGroup": _IMAGE_GROUP} | security,
                "volumes": [{"name": "backup", "persistentVolumeClaim": {"claimName": location.name}}],
            }
        root = self._settings.kubelet_root.rstrip("/")
        if location.kind == "node":
            # The kubelet makes the folder for root, and gives it neither a group nor an SELinux label.
            security = {
                "runAsUser": 0,
                "seLinuxOptions": {"type": "spc_t"},
                "seccompProfile": {"type": "RuntimeDefault"},
            }
            host_path = {"path": f"{root}/gpuyard-history", "type": "DirectoryOrCreate"}
        else:
            path = f"{root}/pods/{location.pod_uid}/volumes/kubernetes.io~empty-dir/history"
            host_path = {"path": path, "type": "Directory"}
        return {
            # The scheduler would refuse a node that is being drained, which is when its copy has to be read.
            "nodeName": location.name,
            "tolerations": [{"operator": "Exists"}],
            "securityContext": security,
            "volumes": [{"name": "backup", "hostPath": host_path}],
        }

    def _key(self, location: BackupLocation) -> str:
        return hashlib.sha256(f"{digest(self.token)} {location!r}".encode()).hexdigest()[:16]


def controller_container(pod: Pod) -> Container:
    containers = pod["spec"]["containers"]
    return next((container for container in containers if container["name"] == "controller"), containers[0])


def _only(fields: Mapping[str, Any], *keys: str) -> Json:
    return {key: fields[key] for key in keys if key in fields}


def _url(pod: Pod) -> str:
    address = pod.get("status", {}).get("podIP")
    if not (address and is_condition_true(pod, "Ready")):
        raise GpuyardError(f"the pod {pod['metadata']['name']} is not ready: {_why_not_ready(pod)}")
    return f"http://{url_host(address)}:{history.BACKUP_PORT}{history.BACKUP_PATH}"


def _why_not_ready(pod: Pod) -> str:
    reasons = [conditions_by_type(pod).get("PodScheduled", {}).get("message")]
    for container in pod.get("status", {}).get("containerStatuses", ()):
        reasons.append(container["state"].get("waiting", {}).get("reason"))
    return next(filter(None, reasons), "starting")
