"""The pods that work on one node for a while, as data."""

from collections.abc import Sequence
from pathlib import PurePosixPath

from gpuyard.api.gpurecoveryplan.crd import NVIDIA_RESET, REFLASH, RecoveryEvent, RecoverySpec
from gpuyard.api.json_types import Json
from gpuyard.controller.maintenance.rollout import FleetSnapshot
from gpuyard.controller.workloads.pods import NO_ACCESS_ACCOUNT, PRIVILEGED, escape_argument, pull_secrets
from gpuyard.kube.pods import RESTRICTED_SECURITY_CONTEXT
from gpuyard.vendors.intel.maintenance.xpu_smi import CONTENT, STAGING, recovery_command

_STAGED = {"name": "update", "mountPath": STAGING}
_STAGING_VOLUME = {"name": "update", "emptyDir": {"medium": "Memory", "sizeLimit": "64Mi"}}
_TELLS = {"terminationMessagePolicy": "FallbackToLogsOnError"}


def base(view: FleetSnapshot, *secrets: str | None) -> Json:
    return {
        "restartPolicy": "Never",
        "serviceAccountName": NO_ACCESS_ACCOUNT,
        "automountServiceAccountToken": False,
        "priorityClassName": view.installation.priority_class,
        "imagePullSecrets": [
            *pull_secrets(view.spec, view.installation),
            *({"name": s} for s in secrets if s),
        ],
        "tolerations": [{"operator": "Exists"}],
    }


def ours(view: FleetSnapshot, name: str, *arguments: str) -> Json:
    """A container that runs one of gpuyard's commands."""
    image = {"image": view.installation.image, "imagePullPolicy": view.installation.pull_policy}
    return {
        "name": name,
        **image,
        "args": list(map(escape_argument, arguments)),
        "securityContext": RESTRICTED_SECURITY_CONTEXT,
        **_TELLS,
    }


def intel(
    view: FleetSnapshot,
    tool: Json,
    content: str | None = None,
    files: Sequence[str] = (),
    *,
    trial: bool = False,
) -> Json:
    """`tool` is the container with `xpu-smi`. A `trial` only pulls the images and checks the files."""
    copy = {
        "name": "fw-copy",
        "image": content,
        "command": ["sh", "-c", f"cp {CONTENT}/* {STAGING} && chmod a+r {STAGING}/*"],
    }
    check = ours(view, "verify", "verify", *(f"{STAGING}/{file}" for file in files))
    main = {"name": "updater", **_TELLS, **tool, "volumeMounts": [_STAGED]}
    if trial:
        main |= {
            "command": ["sh", "-c", "command -v xpu-smi || { echo this image has no xpu-smi; exit 1; }"],
            "env": [],
        }
    else:
        main["securityContext"] = {"privileged": True, "runAsUser": 0}
        main["volumeMounts"] = [_STAGED, {"name": "sys", "mountPath": "/sys"}]
    return {
        "initContainers": [own | _TELLS | {"volumeMounts": [_STAGED]} for own in (copy, check) if content],
        "containers": [main],
        "volumes": [_STAGING_VOLUME, *[_host(view, "sys", "sys")] * (not trial)],
    }


def nvidia_reset(view: FleetSnapshot, slots: Sequence[str]) -> Json:
    root = view.installation.driver_root
    container = ours(
        view, "reset", "reset", "--host-root=/host", *[f"--driver-root={root}"] * bool(root), *slots
    )
    mounts = [
        {"name": "host", "mountPath": "/host", "readOnly": True},
        {"name": "sys", "mountPath": "/host/sys"},
    ]
    return {
        "containers": [container | {"securityContext": PRIVILEGED, "volumeMounts": mounts}],
        "volumes": [_host(view, "host", ""), _host(view, "sys", "sys")],
    }


def _host(view: FleetSnapshot, name: str, path: str) -> Json:
    return {"name": name, "hostPath": {"path": str(PurePosixPath(view.installation.host_root, path))}}


def recovery(view: FleetSnapshot, spec: RecoverySpec, event: RecoveryEvent, *, trial: bool = False) -> Json:
    if (type_ := event.recovery_type.type) == NVIDIA_RESET or not spec.xpu_smi:
        return base(view) | nvidia_reset(view, [event.gpu_bdf])
    firmware = spec.firmware if type_ == REFLASH else None
    source, file = (firmware.source.container_source, firmware.file) if firmware else (None, None)
    tool = {
        "image": spec.xpu_smi.image,
        "imagePullPolicy": spec.xpu_smi.pull_policy,
        "command": recovery_command(type_, event.gpu_bdf, file),
    }
    return base(view) | intel(view, tool, source.name if source else None, [file or ""], trial=trial)
