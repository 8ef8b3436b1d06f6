"""The vendors' own monitoring daemons: for each, a DaemonSet in each mode that any node is in."""

import hashlib
from collections.abc import Iterator
from functools import lru_cache
from itertools import product

from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.api.labels import MANAGED_BY, PART_LABEL
from gpuyard.api.maintenance import DRIVER_LOADING_LABEL, maintenance_mode_label
from gpuyard.api.modes import MODE_LABEL, Mode
from gpuyard.api.names import DOMAIN
from gpuyard.controller.clusterpolicy import references
from gpuyard.controller.clusterpolicy.component import Component, Plan
from gpuyard.controller.clusterpolicy.components import agent_scheduling, metrics_proxy
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.controller.workloads.daemonsets import RESTARTED_AT, pod_counts
from gpuyard.controller.workloads.exporters import exporter_labels, exporter_name
from gpuyard.controller.workloads.pods import METRICS_PORT_NAME, NO_ACCESS_ACCOUNT, pull_secrets
from gpuyard.domain.documents import load_yaml
from gpuyard.kube import kinds
from gpuyard.kube.scheduling import required_node_terms
from gpuyard.vendors.exporter import VendorExporter
from gpuyard.vendors.registry import vendor_profiles

MAX_CONFIG = 2**18

_PART = "vendor-daemon"
_CLAIM = "gpus"


def plan(snapshot: Snapshot) -> Plan:
    if not snapshot.exporters:
        return Plan()
    objects, troubles, kept = list[Json](), [], []
    for vendor, daemon in snapshot.exporters.items():
        if trouble := _trouble(snapshot, daemon):
            # What runs goes on with the configuration that it has.
            troubles.append(f"{daemon.name} is left as it is, since {trouble}")
            kept.append(exporter_name(daemon))
        else:
            objects += _objects(snapshot, vendor, daemon)
    for item in objects:
        item["metadata"]["labels"] = item["metadata"]["labels"] | {PART_LABEL: _PART}
    if troubles:
        return Plan(
            objects, ConditionResult("False", "BadReference", "; ".join(troubles)), kept_prefixes=kept
        )
    return Plan(
        objects, _verdict(snapshot), condition_after_write=_rolling("the DaemonSets have just changed")
    )


def _verdict(snapshot: Snapshot) -> ConditionResult:
    stored = [item for item in snapshot.managed.get(kinds.DAEMON_SET, ()) if COMPONENT.owns(item)]
    states = {item["metadata"]["name"]: pod_counts(item) for item in stored}
    message = "; ".join(f"{name}: {n['ready']} of {n['desired']} ready" for name, n in states.items())
    if all(min(n["ready"], n["updated"]) >= n["desired"] for n in states.values()):
        return ConditionResult("True", "Running", message or "no node is in dra or dp mode")
    return _rolling(message)


def _rolling(message: str) -> ConditionResult:
    return ConditionResult("False", "RollingOut", message, transient=True)


def _trouble(snapshot: Snapshot, daemon: VendorExporter) -> str | None:
    if not (name := daemon.settings.config_map_override):
        return None
    if lack := references.missing(snapshot.references, [("configMap", name, daemon.config_key)]):
        return lack
    flaw = _flaw(_config(snapshot, daemon) or "") if daemon.config_key.endswith(".yaml") else None
    return flaw and f"{daemon.config_key} in the ConfigMap {name} {flaw}"


@lru_cache(maxsize=2)
def _flaw(text: str) -> str | None:
    if len(text) > MAX_CONFIG:
        return f"is longer than {MAX_CONFIG} characters"
    try:
        return None if isinstance(load_yaml(text, ""), dict) else "is not a YAML mapping"
    except GpuyardError as error:
        return str(error).strip()


def _config(snapshot: Snapshot, daemon: VendorExporter) -> str | None:
    override = snapshot.references.get(("configMap", daemon.settings.config_map_override or ""))
    return override.data[daemon.config_key] if override else daemon.config


def _objects(snapshot: Snapshot, vendor: str, daemon: VendorExporter) -> Iterator[Json]:
    name, namespace = exporter_name(daemon), snapshot.installation.namespace
    if daemon.config and not daemon.settings.config_map_override:
        body = kinds.CONFIG_MAP.manifest(name, namespace, {})
        yield {key: value for key, value in body.items() if key != "spec"} | {
            "data": {daemon.config_key: daemon.config}
        }
    modes = (
        snapshot.modes
        - {Mode.NONE}
        - (set() if snapshot.serves(kinds.RESOURCE_CLAIM_TEMPLATE) else {Mode.DRA})
    )
    if Mode.DRA in modes:
        every = {
            "deviceClassName": vendor_profiles()[vendor].driver,
            "allocationMode": "All",
            "adminAccess": True,
            "tolerations": [
                {"operator": "Exists", "effect": effect} for effect in ("NoSchedule", "NoExecute")
            ],
        }
        claim = {
            "metadata": {"labels": MANAGED_BY},
            "spec": {"devices": {"requests": [{"name": "gpu", "exactly": every}]}},
        }
        yield kinds.RESOURCE_CLAIM_TEMPLATE.manifest(name, namespace, claim)
    for mode in sorted(modes):
        selector = exporter_labels(daemon) | {MODE_LABEL: mode.value}
        metadata = {"labels": selector, "annotations": _annotations(snapshot, daemon, f"{name}-{mode}")}
        spec = {
            "selector": {"matchLabels": selector},
            "updateStrategy": {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": "10%"}},
            "template": {"metadata": metadata, "spec": _pod(snapshot, vendor, daemon, mode)},
        }
        yield kinds.DAEMON_SET.manifest(f"{name}-{mode}", namespace, spec, exporter_labels(daemon))


def _annotations(snapshot: Snapshot, daemon: VendorExporter, name: str) -> dict[str, str]:
    """It reads its configuration and credentials only at start, so a change to either rolls its pods."""
    stored = next(
        (i for i in snapshot.managed.get(kinds.DAEMON_SET, ()) if i["metadata"]["name"] == name), None
    )
    before = stored["spec"]["template"]["metadata"].get("annotations", {}) if stored else {}
    found = {key: value for key, value in before.items() if key == RESTARTED_AT}
    if config := _config(snapshot, daemon):
        found[daemon.config_annotation] = hashlib.sha256(config.encode()).hexdigest()
    used = [snapshot.references.get(source[:2]) for source in references.otlp_sources(snapshot.spec)]
    if daemon.pushes_otlp and used:
        found[f"{DOMAIN}/credentials-versions"] = ",".join(item.version if item else "" for item in used)
    return found


def _pod(snapshot: Snapshot, vendor: str, daemon: VendorExporter, mode: Mode) -> Json:
    resources, mounts, volumes = (
        daemon.container["resources"],
        daemon.container["volumeMounts"],
        daemon.volumes,
    )
    if _config(snapshot, daemon):
        source = daemon.settings.config_map_override or exporter_name(daemon)
        mounts = [*mounts, {"name": "config", "mountPath": daemon.config_folder, "readOnly": True}]
        volumes = [*volumes, {"name": "config", "configMap": {"name": source}}]
    by_claim = {"claims": [{"name": _CLAIM}]}
    container = daemon.container | {
        "name": daemon.name,
        "image": daemon.settings.image,
        "resources": resources
        | (by_claim if mode is Mode.DRA else {"limits": resources["limits"] | {daemon.resource: "1"}}),
        "volumeMounts": mounts,
    }
    if daemon.loopback_port:
        containers = [container, metrics_proxy.container(snapshot.installation, daemon)]
        account, volumes = metrics_proxy.ACCOUNT, [*volumes, metrics_proxy.TOKEN_VOLUME]
    else:
        port = {"name": METRICS_PORT_NAME, "containerPort": daemon.port}
        containers = [
            container | {"ports": [port], "readinessProbe": {"tcpSocket": {"port": METRICS_PORT_NAME}}}
        ]
        account = NO_ACCESS_ACCOUNT
    claims = [{"name": _CLAIM, "resourceClaimTemplateName": exporter_name(daemon)}]
    agent = agent_scheduling.desired_scheduling(snapshot)
    return {
        "serviceAccountName": account,
        "automountServiceAccountToken": False,
        "imagePullSecrets": pull_secrets(snapshot.spec, snapshot.installation),
        "containers": containers,
        "volumes": volumes,
        "resourceClaims": claims if mode is Mode.DRA else [],
        "nodeSelector": {**agent["nodeSelector"], **daemon.node_selector},
        "tolerations": agent["tolerations"],
        "affinity": _affinity(snapshot, vendor, daemon, mode, agent["affinity"]),
    }


def _affinity(snapshot: Snapshot, vendor: str, daemon: VendorExporter, mode: Mode, agents: Json) -> Json:
    """Its own, and only where an agent is in that mode and has found such a GPU."""
    usual, own = mode is snapshot.spec.resource_registration, daemon.settings.affinity
    values = [other.value for other in Mode if (other is mode) != usual]
    needs: list[Json] = [{"key": MODE_LABEL, "operator": "NotIn" if usual else "In", "values": values}]
    needs += [{"key": f"{DOMAIN}/{vendor}.count", "operator": "Exists"}] * snapshot.spec.inventory.node_labels
    # It has the driver open, so it leaves a node whose driver is to be replaced.
    needs += [
        {"key": key, "operator": "DoesNotExist"}
        for key in (maintenance_mode_label(vendor), DRIVER_LOADING_LABEL)
    ]
    affinity = own.stored() if own else {}
    choices = [[{"matchExpressions": needs}], *filter(None, map(required_node_terms, (agents, affinity)))]
    terms = [
        {
            key: [need for term in some for need in term.get(key, ())]
            for key in ("matchExpressions", "matchFields")
        }
        for some in product(*choices)
    ]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    return affinity | {"nodeAffinity": affinity.get("nodeAffinity", {}) | required}


COMPONENT = Component(
    "VendorDaemonsReady",
    [kinds.CONFIG_MAP, kinds.RESOURCE_CLAIM_TEMPLATE, kinds.DAEMON_SET],
    plan,
    part=_PART,
)
