"""The places that can hold a copy of the history, and the pods through which the controller reaches them."""

import hashlib
import secrets
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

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

NAME = "gpuyard-history-backup"
"""The name of the PersistentVolumeClaim, and the start of each pod's."""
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
    """The pod whose `emptyDir` it is."""

    def __str__(self) -> str:
        what = {"claim": "the claim", "node": "the node", "emptyDir": "the old controller's pod on"}
        return f"{what[self.kind]} {self.name}"


class BackupPods:
    """Each controller process makes its own, so that one which has lost the Lease can write to none."""

    def __init__(self, client: Client, settings: HistoryBackup, namespace: str, controller: Json) -> None:
        self.token = secrets.token_urlsafe(32)
        self._client = client
        self._settings = settings
        self._namespace = namespace
        self._controller = controller

    async def run_only(
        self, places: Collection[BackupLocation]
    ) -> tuple[dict[BackupLocation, str], dict[BackupLocation, str]]:
        """The URL of each place that can be reached, and for each other one why not."""
        wanted, running = {self._key(place): place for place in places}, dict[BackupLocation, Json]()
        for pod in await self.pods_named(NAME):
            place = wanted.get(pod["metadata"]["labels"].get(_KEY_LABEL))
            if place and place not in running and pod["status"].get("phase") not in ("Failed", "Succeeded"):
                running[place] = pod
            else:
                path = POD.path(self._namespace, pod["metadata"]["name"])
                await self._client.delete(path, {"uid": pod["metadata"]["uid"]})
        urls, problems = {}, {}
        for place in places:
            try:
                pod = running.get(place) or await self._client.create(
                    POD.path(self._namespace), self.manifest(place)
                )
                urls[place] = _url(pod)
            except GpuyardError as error:
                problems[place] = str(error)
        return urls, problems

    async def pods_named(self, name: str) -> list[Json]:
        found = await self._client.list_or_none(
            POD.path(self._namespace), {"labelSelector": f"{_NAME_LABEL}={name}"}
        )
        return [pod for pod in found or () if not is_terminating(pod)]

    def manifest(self, place: BackupLocation) -> Json:
        metadata, spec = self._controller["metadata"], self._controller["spec"]
        model = controller_container(self._controller)
        # A folder below the volume's root can be closed to the node's other users.
        folder = _MOUNT if place.kind == "emptyDir" else f"{_MOUNT}/store"
        container: Json = {
            "name": "backup",
            **{key: model[key] for key in ("image", "imagePullPolicy") if key in model},
            "args": ["history-backup", f"--backup-dir={folder}", f"--token-sha256={digest(self.token)}"],
            "resources": model.get("resources", {}) | {"requests": {"cpu": "1m", "memory": "64Mi"}},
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
                "labels": {_NAME_LABEL: NAME, _KEY_LABEL: self._key(place)},
                # With these two, the pod holds up neither `kubectl drain` nor the cluster autoscaler.
                "ownerReferences": [owner | {"controller": True}],
                "annotations": {"cluster-autoscaler.kubernetes.io/safe-to-evict": "true"},
            },
            "spec": {
                **{key: spec[key] for key in ("imagePullSecrets", "priorityClassName") if key in spec},
                "serviceAccountName": "gpuyard-monitor",
                "automountServiceAccountToken": False,
                "terminationGracePeriodSeconds": 5,
                "containers": [container],
                **self._storage(place),
            },
        }

    def _storage(self, place: BackupLocation) -> Json:
        """The pod's volume, where it runs, and as whom."""
        spec = self._controller["spec"]
        # OpenShift puts the user that it has assigned on the container.
        user = controller_container(self._controller).get("securityContext", {}).get("runAsUser")
        security = spec.get("securityContext", {}) | ({"runAsUser": user} if user else {})
        if place.kind == "claim":
            return {
                **{key: spec[key] for key in ("nodeSelector", "tolerations", "affinity") if key in spec},
                "securityContext": {"fsGroup": _IMAGE_GROUP} | security,
                "volumes": [{"name": "backup", "persistentVolumeClaim": {"claimName": place.name}}],
            }
        root = self._settings.kubelet_root.rstrip("/")
        if place.kind == "node":
            # The kubelet makes the folder for root, and gives it neither a group nor an SELinux label.
            security = {
                "runAsUser": 0,
                "seLinuxOptions": {"type": "spc_t"},
                "seccompProfile": {"type": "RuntimeDefault"},
            }
            host_path = {"path": f"{root}/gpuyard-history", "type": "DirectoryOrCreate"}
        else:
            path = f"{root}/pods/{place.pod_uid}/volumes/kubernetes.io~empty-dir/history"
            host_path = {"path": path, "type": "Directory"}
        return {
            # The scheduler would refuse a node that is being drained, which is when its copy has to be read.
            "nodeName": place.name,
            "tolerations": [{"operator": "Exists"}],
            "securityContext": security,
            "volumes": [{"name": "backup", "hostPath": host_path}],
        }

    def _key(self, place: BackupLocation) -> str:
        return hashlib.sha256(f"{digest(self.token)} {place!r}".encode()).hexdigest()[:16]


def controller_container(pod: Json) -> Json:
    containers: list[Json] = pod["spec"]["containers"]
    return next((container for container in containers if container["name"] == "controller"), containers[0])


def _url(pod: Json) -> str:
    status = pod.get("status", {})
    if is_condition_true(pod, "Ready") and status.get("podIP"):
        return f"http://{url_host(status['podIP'])}:{history.BACKUP_PORT}{history.BACKUP_PATH}"
    waiting = [each["state"].get("waiting", {}).get("reason") for each in status.get("containerStatuses", ())]
    why = conditions_by_type(pod).get("PodScheduled", {}).get("message") or next(
        filter(None, waiting), "starting"
    )
    raise GpuyardError(f"the pod {pod['metadata']['name']} is not ready: {why}")
