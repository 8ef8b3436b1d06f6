"""The pod that runs `gpuyard runtime`, and the names that its DaemonSets and its Jobs share."""

from collections.abc import Iterable, Sequence

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.json_types import Json
from gpuyard.api.names import DOMAIN
from gpuyard.controller.config import Installation
from gpuyard.controller.workloads.pods import NO_ACCESS_ACCOUNT, PRIVILEGED, pull_secrets
from gpuyard.domain.digest import digest
from gpuyard.kube.objects import DaemonSet

RUNTIME_PART = "runtime"
CONFIGURE = "runtime/configure"
"""The owner of the maintenance that edits a node's runtimes."""
RESTORE = "runtime/restore"
"""The owner of the maintenance that undoes those edits."""
CONFIGURED_LABEL = f"{DOMAIN}/runtime-configured"
"""A Node has this label while its runtimes may have gpuyard's edits."""
CHECK_ONLY = "--check-only"


def rollout_revision(owner: str, daemon_sets: Sequence[DaemonSet]) -> str:
    """Return the revision for which a failure is remembered, so that other settings get a fresh try."""
    return digest(sorted(map(arguments_of, daemon_sets)) if owner == CONFIGURE else [])


def arguments_of(daemon_set: DaemonSet) -> list[str]:
    return list(daemon_set["spec"]["template"]["spec"]["containers"][0]["args"])


def runtime_arguments(flags: Iterable[str]) -> list[str]:
    return ["runtime", "--host-root=/host", *flags]


def restoring_arguments(spec: PolicySpec) -> list[str]:
    """The first release did not store a runtime's socket beside its edits, so the policy's is passed."""
    sockets = {name: getattr(spec.runtime, name).socket for name in ("containerd", "crio", "docker")}
    return runtime_arguments(f"--socket={name}={path}" for name, path in sockets.items() if path)


def runtime_pod_spec(spec: PolicySpec, installation: Installation, arguments: list[str]) -> Json:
    container = {
        "name": "runtime",
        "image": installation.image,
        "imagePullPolicy": installation.pull_policy,
        "args": arguments,
        "securityContext": PRIVILEGED,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [{"name": "host", "mountPath": "/host"}],
    }
    return {
        "serviceAccountName": NO_ACCESS_ACCOUNT,
        "automountServiceAccountToken": False,
        "priorityClassName": installation.priority_class,
        "imagePullSecrets": pull_secrets(spec, installation),
        "hostPID": True,  # The pod has to signal the runtime's process.
        "terminationGracePeriodSeconds": 120,  # A reload that is under way must end, and may be undone.
        "containers": [container],
        "volumes": [{"name": "host", "hostPath": {"path": installation.host_root, "type": "Directory"}}],
        "tolerations": [{"operator": "Exists"}],
    }
