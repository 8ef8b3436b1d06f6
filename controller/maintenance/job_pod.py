"""The vendor-neutral parts of the pods that do one piece of work on one node."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.json_types import Json
from gpuyard.controller.config import Installation
from gpuyard.controller.workloads.pods import NO_ACCESS_ACCOUNT, PRIVILEGED, escape_argument, pull_secrets
from gpuyard.kube.pods import RESTRICTED_SECURITY_CONTEXT


@dataclass(frozen=True)
class JobPodBuilder:
    policy: PolicySpec
    installation: Installation

    @property
    def driver_root(self) -> str | None:
        return self.installation.driver_root

    def pod_spec(self, fields: Json, pull_secret: str | None = None) -> Json:
        """Complete `fields`, which have the containers and volumes, to the spec of a pod that runs once."""
        secrets = list(pull_secrets(self.policy, self.installation))
        if pull_secret:
            secrets.append({"name": pull_secret})
        return {
            "restartPolicy": "Never",
            "serviceAccountName": NO_ACCESS_ACCOUNT,
            "automountServiceAccountToken": False,
            "priorityClassName": self.installation.priority_class,
            "imagePullSecrets": secrets,
            "tolerations": [{"operator": "Exists"}],
            **fields,
        }

    def gpuyard_container(self, name: str, arguments: Sequence[str], *, privileged: bool = False) -> Json:
        return {
            "name": name,
            "image": self.installation.image,
            "imagePullPolicy": self.installation.pull_policy,
            "args": [escape_argument(argument) for argument in arguments],
            "securityContext": PRIVILEGED if privileged else RESTRICTED_SECURITY_CONTEXT,
            "terminationMessagePolicy": "FallbackToLogsOnError",
        }

    def host_volume(self, name: str, path: str) -> Json:
        return {"name": name, "hostPath": {"path": str(PurePosixPath(self.installation.host_root, path))}}
