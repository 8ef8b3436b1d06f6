"""The DaemonSets that configure the nodes' container runtimes, and the RuntimeClasses.

Their pods install the toolkit, and are ready while the runtimes are as wanted. They restart none: that is a
maintenance, as is restoring a node that has our label and is no longer selected.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.api.labels import PART_LABEL
from gpuyard.api.maintenance import DRIVER_LABEL, MAINTENANCE_ANNOTATION
from gpuyard.api.names import DOMAIN
from gpuyard.controller.cache.views import RUNTIME_POD_NAME
from gpuyard.controller.clusterpolicy.component import Component, Plan
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.controller.config import Installation
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.controller.workloads.daemonsets import pod_counts
from gpuyard.controller.workloads.pods import NO_ACCESS_ACCOUNT, PRIVILEGED, pull_secrets
from gpuyard.controller.workloads.scheduling import is_schedulable_on
from gpuyard.domain.digest import digest
from gpuyard.domain.node_annotations import MaintenanceState, parse_maintenance_state
from gpuyard.domain.text import join_truncated
from gpuyard.kube import kinds
from gpuyard.vendors.nvidia.maintenance import driver
from gpuyard.vendors.nvidia.maintenance.driver_mounts import DRIVER_ROOT

NAME = RUNTIME_POD_NAME
PART = {PART_LABEL: "runtime"}
CONFIGURE, RESTORE = "runtime/configure", "runtime/restore"
"""These are the owners of the two kinds of maintenance."""
CONFIGURED_LABEL = f"{DOMAIN}/runtime-configured"
"""A Node has this label while its runtimes may have edits of ours."""
CHECK_ONLY = "--check-only"

_PORT = 8080
_CHANGED = ConditionResult("False", "RollingOut", "the DaemonSets have just changed", transient=True)
_RESTORING = ConditionResult(
    "False", "Restoring", "the runtimes' settings are being restored", transient=True
)
# A pod that has started has checked its node once. If it is then not ready, a runtime needs a change.
_PROBES = {
    "startupProbe": {
        "httpGet": {"path": "/startupz", "port": _PORT},
        "periodSeconds": 1,
        "failureThreshold": 600,
    },
    "readinessProbe": {"httpGet": {"path": "/readyz", "port": _PORT}, "periodSeconds": 2},
}


def plan(snapshot: Snapshot) -> Plan:
    settings = snapshot.spec.runtime
    if not settings.configure:
        return restoring(snapshot)
    if not snapshot.spec.inventory.node_labels:
        return Plan(
            condition=ConditionResult("False", "NoNodeLabels", "it needs inventory.nodeLabels"), frozen=True
        )
    objects = [
        _daemon_set(snapshot, name, _checking_pod(snapshot, needs, root))
        for name, needs, root in _variants(snapshot)
    ]
    for handler in driver.HANDLERS if settings.toolkit_image else ():
        head = {
            key: value
            for key, value in kinds.RUNTIME_CLASS.manifest(handler, None, {}, PART).items()
            if key != "spec"
        }
        objects.append(head | {"handler": handler, "scheduling": {"nodeSelector": settings.node_selector}})
    configured = ConditionResult("True", "Configured", f"CDI is on in {', '.join(settings.configure)}")
    lagging, failure = _lagging(snapshot, _stored(snapshot)), _failure(snapshot, CONFIGURE)
    verdict = failure or _with_holdup(snapshot, lagging) or _unrestored(snapshot) or configured
    return Plan(objects, verdict, condition_after_write=_CHANGED, accepts_foreign_objects=True)


def restoring(snapshot: Snapshot) -> Plan:
    """It has no verdict once there is nothing left to do. Nodes that are down are not waited for."""
    nodes = [node for pod in snapshot.runtime_pods if (node := snapshot.nodes.get(pod.node))]
    verdict = _unrestored(snapshot, everywhere=True)
    verdict = verdict or (_RESTORING if _stored(snapshot) or any(node.ready for node in nodes) else None)
    # Until a node has the label, only its pod shows that it has to be restored.
    unlabelled = any(CONFIGURED_LABEL not in node.labels for node in nodes)
    return Plan(condition=verdict, frozen=unlabelled)


def revision(owner: str, daemon_sets: Sequence[Json]) -> str:
    """Returns what a failure is remembered for, so that other settings get a fresh try."""
    return digest(sorted(map(arguments_of, daemon_sets)) if owner == CONFIGURE else [])


def arguments_of(daemon_set: Json) -> list[str]:
    return list(daemon_set["spec"]["template"]["spec"]["containers"][0]["args"])


def restoring_arguments(spec: PolicySpec) -> list[str]:
    """The first release did not store a runtime's socket beside its edits, so the policy's is passed."""
    sockets = {name: getattr(spec.runtime, name).socket for name in ("containerd", "crio", "docker")}
    return _arguments(*(f"--socket={name}={path}" for name, path in sockets.items() if path))


def _records(snapshot: Snapshot) -> Iterator[tuple[str, MaintenanceState]]:
    for name, node in sorted(snapshot.nodes.items()):
        with suppress(GpuyardError):  # The engine names a record that it cannot read, once it needs it.
            if text := node.annotations.get(MAINTENANCE_ANNOTATION):
                yield name, parse_maintenance_state(text)


def _failure(snapshot: Snapshot, owner: str) -> ConditionResult | None:
    wanted = revision(owner, _stored(snapshot))
    for name, stored in _records(snapshot):
        if (outcome := stored.outcome(owner, wanted)) and outcome.failure:
            message = f"{owner} has stopped, as it failed on {name}: {outcome.failure}"
            if owner == RESTORE:
                message += f"; to leave that node as it is, remove its label {CONFIGURED_LABEL}"
            return ConditionResult("False", "NodeFailed", message)
    return None


def _unrestored(snapshot: Snapshot, *, everywhere: bool = False) -> ConditionResult | None:
    selector = snapshot.spec.runtime.node_selector
    names = {
        name
        for name, node in snapshot.nodes.items()
        if node.ready and CONFIGURED_LABEL in node.labels
        if everywhere or not selector.items() <= node.labels.items()
    }
    names |= {
        name for name, stored in _records(snapshot) if stored.current and stored.current.owner == RESTORE
    }
    if not names:
        return None
    verdict = replace(_RESTORING, message=f"{_RESTORING.message} on {join_truncated(sorted(names), 5)}")
    return _failure(snapshot, RESTORE) or _with_holdup(snapshot, verdict)


def _with_holdup(snapshot: Snapshot, verdict: ConditionResult | None) -> ConditionResult | None:
    if not (verdict and snapshot.runtime_holdup):
        return verdict
    return replace(verdict, message=f"{verdict.message}; {snapshot.runtime_holdup}")


def _stored(snapshot: Snapshot) -> list[Json]:
    return [item for item in snapshot.managed.get(kinds.DAEMON_SET, ()) if COMPONENT.owns(item)]


def _lagging(snapshot: Snapshot, stored: Sequence[Json]) -> ConditionResult | None:
    """Nodes that are down are not waited for."""
    for item in stored:
        name, (desired, ready, updated) = item["metadata"]["name"], pod_counts(item).values()
        down = sum(
            not node.ready and is_schedulable_on(item["spec"]["template"]["spec"], node)
            for node in snapshot.nodes.values()
        )
        if item.get("status", {}).get("observedGeneration", 0) < item["metadata"]["generation"]:
            return _CHANGED
        if min(ready, updated) < desired - down:
            message = (
                f"{min(ready, updated)} of {desired} pods of {name} are ready, and the others' logs say why"
            )
            return ConditionResult("False", "RollingOut", message, transient=True)
    return None


def _variants(snapshot: Snapshot) -> Iterator[tuple[str, dict[str, bool], str | None]]:
    """Name, the labels that its nodes have or lack, and the driver's root if it installs the toolkit."""
    if not snapshot.spec.runtime.toolkit_image:
        yield NAME, {f"{DOMAIN}/gpu.present": True}, None
        return
    # The toolkit's installer reads the driver.
    yield NAME, {f"{DOMAIN}/gpu.present": True, f"{DOMAIN}/nvidia.count": False}, None
    yield (
        f"{NAME}-host-driver",
        {driver.VERSION_LABEL: True, DRIVER_LABEL: False},
        snapshot.installation.driver_root or "/",
    )
    yield f"{NAME}-pool-driver", {driver.VERSION_LABEL: True, DRIVER_LABEL: True}, DRIVER_ROOT


def _arguments(*flags: str) -> list[str]:
    return ["runtime", "--host-root=/host", *flags]


def _checking_pod(snapshot: Snapshot, needs: dict[str, bool], driver_root: str | None) -> Json:
    settings = snapshot.spec.runtime
    flags = [f"--configure={','.join(sorted(settings.configure))}"]
    for name in settings.configure:
        flags += [f"--{key}={name}={path}" for key, path in getattr(settings, name).stored().items()]
    if driver_root:
        flags += driver.toolkit_flags(
            settings.toolkit_dir, default=settings.set_as_default, hook=settings.legacy_hook
        )
    spec = pod(snapshot.spec, snapshot.installation, _arguments(CHECK_ONLY, *flags))
    spec["containers"][0] |= _PROBES
    if driver_root and settings.toolkit_image:
        container, volumes = driver.toolkit(
            settings.toolkit_image, settings.toolkit_dir, driver_root, snapshot.installation.host_root
        )
        spec |= {"initContainers": [container], "volumes": [*spec["volumes"], *volumes]}
    term = {
        "matchExpressions": [
            {"key": key, "operator": "Exists" if has else "DoesNotExist"} for key, has in needs.items()
        ]
    }
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    return spec | {"nodeSelector": settings.node_selector, "affinity": {"nodeAffinity": required}}


def pod(spec: PolicySpec, installation: Installation, arguments: list[str]) -> Json:
    """Returns what the DaemonSets' pods and the Jobs' have in common."""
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
        "hostPID": True,  # To signal the runtime.
        "terminationGracePeriodSeconds": 120,  # For a reload that is under way, and its undoing.
        "containers": [container],
        "volumes": [{"name": "host", "hostPath": {"path": installation.host_root, "type": "Directory"}}],
        "tolerations": [{"operator": "Exists"}],
    }


def _daemon_set(snapshot: Snapshot, name: str, pod_spec: Json) -> Json:
    labels = {"app.kubernetes.io/name": NAME, "app.kubernetes.io/instance": name}
    spec = {
        "selector": {"matchLabels": labels},
        "updateStrategy": {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": "10%"}},
        "template": {"metadata": {"labels": labels}, "spec": pod_spec},
    }
    return kinds.DAEMON_SET.manifest(name, snapshot.installation.namespace, spec, labels | PART)


COMPONENT = Component("RuntimeReady", [kinds.DAEMON_SET, kinds.RUNTIME_CLASS], plan, part=PART[PART_LABEL])
