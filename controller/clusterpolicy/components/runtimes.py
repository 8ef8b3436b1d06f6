"""The DaemonSets that check the nodes' container runtimes.

Their pods install the toolkit, and are ready while the runtimes are as the policy wants them. They restart
no runtime. That is a maintenance, as is restoring a node that has our label and is no longer selected.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from gpuyard.api.json_types import Json
from gpuyard.api.labels import PART_LABEL
from gpuyard.api.maintenance import DRIVER_LABEL
from gpuyard.api.names import DOMAIN
from gpuyard.controller.cache.views import RUNTIME_POD_NAME
from gpuyard.controller.clusterpolicy.component import Component, Plan
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.controller.maintenance.runtime_pods import (
    CHECK_ONLY,
    CONFIGURE,
    CONFIGURED_LABEL,
    RESTORE,
    RUNTIME_PART,
    rollout_revision,
    runtime_arguments,
    runtime_pod_spec,
)
from gpuyard.controller.maintenance.snapshot import stored_states
from gpuyard.controller.workloads.daemonsets import pod_counts
from gpuyard.controller.workloads.scheduling import is_schedulable_on
from gpuyard.domain.text import join_truncated
from gpuyard.kube.kinds import DAEMON_SET
from gpuyard.kube.objects import DaemonSet
from gpuyard.vendors.maintenance_lookup import toolkit_provider

_PART_LABELS = {PART_LABEL: RUNTIME_PART}
_PROBE_PORT = 8080
_MAX_NAMED = 5
_JUST_CHANGED = ConditionResult("False", "RollingOut", "the DaemonSets have just changed", transient=True)
_RESTORING = ConditionResult(
    "False", "Restoring", "the runtimes' settings are being restored", transient=True
)
# A pod that has started has checked its node once. If it is then not ready, a runtime needs a change.
_PROBES = {
    "startupProbe": {
        "httpGet": {"path": "/startupz", "port": _PROBE_PORT},
        "periodSeconds": 1,
        "failureThreshold": 600,
    },
    "readinessProbe": {"httpGet": {"path": "/readyz", "port": _PROBE_PORT}, "periodSeconds": 2},
}


class _Variant(NamedTuple):
    """One of the DaemonSets. No node is selected by two."""

    name: str
    node_labels: Mapping[str, bool]
    """Whether its nodes have or lack each label."""
    driver_root: str | None = None
    """Where the driver is, if the pod installs the toolkit."""


def plan(snapshot: Snapshot) -> Plan:
    settings = snapshot.spec.runtime
    if not settings.configure:
        return restoring(snapshot)
    if not snapshot.spec.inventory.node_labels:
        message = "runtime.configure needs inventory.nodeLabels"
        return Plan(condition=ConditionResult("False", "NoNodeLabels", message), frozen=True)
    objects = [_daemon_set(snapshot, variant) for variant in _variants(snapshot)]
    condition = (
        _failure(snapshot, CONFIGURE)
        or _with_holdup(snapshot, _rolling_out(snapshot))
        or _unrestored(snapshot)
        or ConditionResult("True", "Configured", f"CDI is on in {', '.join(settings.configure)}")
    )
    return Plan(objects, condition, condition_after_write=_JUST_CHANGED, accepts_foreign_objects=True)


def restoring(snapshot: Snapshot) -> Plan:
    """Return the plan that restores every node. It has no condition once that is done.

    Nodes that are down are not waited for.
    """
    nodes = [snapshot.nodes[pod.node] for pod in snapshot.runtime_pods if pod.node in snapshot.nodes]
    condition = _unrestored(snapshot, everywhere=True)
    if not condition and (_stored_daemon_sets(snapshot) or any(node.ready for node in nodes)):
        condition = _RESTORING
    # Until a node has the label, only its pod shows that it has to be restored.
    return Plan(condition=condition, frozen=any(CONFIGURED_LABEL not in node.labels for node in nodes))


def is_toolkit_rolled_out(snapshot: Snapshot) -> bool:
    """Return whether every selected node that is up has the toolkit's handlers."""
    stored = {item["metadata"]["name"] for item in _stored_daemon_sets(snapshot)}
    return stored == {variant.name for variant in _variants(snapshot)} and not _rolling_out(snapshot)


def _failure(snapshot: Snapshot, owner: str) -> ConditionResult | None:
    revision = rollout_revision(owner, _stored_daemon_sets(snapshot))
    for name, state in sorted(stored_states(snapshot.nodes.values()).items()):
        outcome = state.outcome(owner, revision)
        if outcome and outcome.failure:
            message = f"{owner} has stopped, as it failed on {name}: {outcome.failure}"
            if owner == RESTORE:
                message += f"; to leave that node as it is, remove its label {CONFIGURED_LABEL}"
            return ConditionResult("False", "NodeFailed", message)
    return None


def _unrestored(snapshot: Snapshot, *, everywhere: bool = False) -> ConditionResult | None:
    """Without `everywhere`, only the nodes that the policy no longer selects have to be restored."""
    names = set()
    for name, node in snapshot.nodes.items():
        is_selected = not everywhere and snapshot.spec.runtime.node_selector.items() <= node.labels.items()
        if node.ready and CONFIGURED_LABEL in node.labels and not is_selected:
            names.add(name)
    for name, state in stored_states(snapshot.nodes.values()).items():
        if state.current and state.current.owner == RESTORE:
            names.add(name)
    if not names:
        return None
    message = f"{_RESTORING.message} on {join_truncated(sorted(names), _MAX_NAMED)}"
    return _failure(snapshot, RESTORE) or _with_holdup(snapshot, replace(_RESTORING, message=message))


def _with_holdup(snapshot: Snapshot, condition: ConditionResult | None) -> ConditionResult | None:
    if not condition or not snapshot.runtime_holdup:
        return condition
    return replace(condition, message=f"{condition.message}; {snapshot.runtime_holdup}")


def _stored_daemon_sets(snapshot: Snapshot) -> list[DaemonSet]:
    return [item for item in snapshot.objects(DAEMON_SET) if COMPONENT.owns(item)]


def _rolling_out(snapshot: Snapshot) -> ConditionResult | None:
    """Nodes that are down are not waited for."""
    for item in _stored_daemon_sets(snapshot):
        if item.get("status", {}).get("observedGeneration", 0) < item["metadata"]["generation"]:
            return _JUST_CHANGED
        counts = pod_counts(item)
        done = min(counts["ready"], counts["updated"])
        pod_spec = item["spec"]["template"]["spec"]
        down = sum(not node.ready and is_schedulable_on(pod_spec, node) for node in snapshot.nodes.values())
        if done < counts["desired"] - down:
            name = item["metadata"]["name"]
            message = f"{done} of {counts['desired']} pods of {name} are ready, and the others' logs say why"
            return ConditionResult("False", "RollingOut", message, transient=True)
    return None


def _variants(snapshot: Snapshot) -> Iterator[_Variant]:
    has_gpu = {f"{DOMAIN}/gpu.present": True}
    if not snapshot.spec.runtime.toolkit_image:
        yield _Variant(RUNTIME_POD_NAME, has_gpu)
        return
    # The toolkit's installer reads the driver, so it runs only where that works, and must know where it is.
    toolkit = toolkit_provider()
    has_driver = {toolkit.driver_version_label: True}
    host_driver_root = snapshot.installation.driver_root or "/"
    yield _Variant(RUNTIME_POD_NAME, has_gpu | {f"{DOMAIN}/{toolkit.vendor}.count": False})
    yield _Variant(f"{RUNTIME_POD_NAME}-host-driver", has_driver | {DRIVER_LABEL: False}, host_driver_root)
    yield _Variant(
        f"{RUNTIME_POD_NAME}-pool-driver", has_driver | {DRIVER_LABEL: True}, toolkit.pool_driver_root
    )


def _checking_pod(snapshot: Snapshot, variant: _Variant) -> Json:
    settings = snapshot.spec.runtime
    toolkit = toolkit_provider()
    flags = [CHECK_ONLY, f"--configure={','.join(sorted(settings.configure))}"]
    for name in settings.configure:
        flags += [f"--{key}={name}={path}" for key, path in getattr(settings, name).stored().items()]
    if variant.driver_root:
        flags += toolkit.runtime_flags(
            settings.toolkit_dir, as_default=settings.set_as_default, with_hook=settings.legacy_hook
        )
    spec = runtime_pod_spec(snapshot.spec, snapshot.installation, runtime_arguments(flags))
    spec["containers"][0] |= _PROBES
    if variant.driver_root and settings.toolkit_image:
        installer, volumes = toolkit.installer(
            settings.toolkit_image, settings.toolkit_dir, variant.driver_root, snapshot.installation.host_root
        )
        spec["initContainers"] = [installer]
        spec["volumes"] += volumes
    expressions = [
        {"key": key, "operator": "Exists" if exists else "DoesNotExist"}
        for key, exists in variant.node_labels.items()
    ]
    required = {
        "requiredDuringSchedulingIgnoredDuringExecution": {
            "nodeSelectorTerms": [{"matchExpressions": expressions}]
        }
    }
    return spec | {"nodeSelector": settings.node_selector, "affinity": {"nodeAffinity": required}}


def _daemon_set(snapshot: Snapshot, variant: _Variant) -> Json:
    labels = {"app.kubernetes.io/name": RUNTIME_POD_NAME, "app.kubernetes.io/instance": variant.name}
    spec = {
        "selector": {"matchLabels": labels},
        "updateStrategy": {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": "10%"}},
        "template": {"metadata": {"labels": labels}, "spec": _checking_pod(snapshot, variant)},
    }
    return DAEMON_SET.manifest(variant.name, snapshot.installation.namespace, spec, labels | _PART_LABELS)


COMPONENT = Component("RuntimeReady", [DAEMON_SET], plan, part=RUNTIME_PART)
