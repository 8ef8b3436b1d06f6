"""The component that runs the vendors' own metrics exporters.

Each exporter gets one DaemonSet for each mode that any node is in, because the modes give a pod its GPUs
in different ways.
"""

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
from gpuyard.controller.workloads.daemonsets import pod_counts, restart_annotation
from gpuyard.controller.workloads.exporters import exporter_labels, exporter_name
from gpuyard.controller.workloads.pods import METRICS_PORT_NAME, NO_ACCESS_ACCOUNT, pull_secrets
from gpuyard.domain.documents import load_yaml
from gpuyard.kube import kinds
from gpuyard.kube.scheduling import required_node_terms
from gpuyard.vendors.exporter import VendorExporter
from gpuyard.vendors.registry import vendor_profiles

_MAX_CONFIG_CHARACTERS = 2**18
_PART = "vendor-daemon"
_CLAIM = "gpus"


def plan(snapshot: Snapshot) -> Plan:
    if not snapshot.exporters:
        return Plan()
    objects: list[Json] = []
    problems = []
    kept = []
    for vendor, exporter in snapshot.exporters.items():
        problem = _override_problem(snapshot, exporter)
        if problem:
            # An exporter that is running goes on with the configuration that it has.
            problems.append(f"{exporter.name} is not updated, because {problem}")
            kept.append(exporter_name(exporter))
        else:
            objects += _objects(snapshot, vendor, exporter)
    for item in objects:
        item["metadata"]["labels"] = item["metadata"]["labels"] | {PART_LABEL: _PART}
    if problems:
        return Plan(
            objects, ConditionResult("False", "BadReference", "; ".join(problems)), kept_prefixes=kept
        )
    just_changed = _rolling_out("the exporters' DaemonSets have just changed")
    return Plan(objects, _condition(snapshot), condition_after_write=just_changed)


def _condition(snapshot: Snapshot) -> ConditionResult:
    sentences = []
    rolled_out = True
    for item in filter(COMPONENT.owns, snapshot.objects(kinds.DAEMON_SET)):
        desired, ready, updated = pod_counts(item).values()
        sentences.append(f"{ready} of {desired} pods of {item['metadata']['name']} are ready")
        rolled_out = rolled_out and min(ready, updated) >= desired
    message = "; ".join(sentences) or "no exporter runs, because no node is in dra or dp mode"
    return ConditionResult("True", "Running", message) if rolled_out else _rolling_out(message)


def _rolling_out(message: str) -> ConditionResult:
    return ConditionResult("False", "RollingOut", message, transient=True)


def _override_problem(snapshot: Snapshot, exporter: VendorExporter) -> str | None:
    """Return what is wrong with the user's own ConfigMap for the exporter."""
    name = exporter.settings.config_map_override
    if not name:
        return None
    missing = references.missing(snapshot.references, [("configMap", name, exporter.config_key)])
    if missing or not exporter.config_key.endswith(".yaml"):
        return missing
    problem = _yaml_problem(_config(snapshot, exporter) or "")
    return f"{exporter.config_key} in the ConfigMap {name} {problem}" if problem else None


@lru_cache(maxsize=2)
def _yaml_problem(text: str) -> str | None:
    if len(text) > _MAX_CONFIG_CHARACTERS:
        return f"is longer than {_MAX_CONFIG_CHARACTERS} characters"
    try:
        return None if isinstance(load_yaml(text, ""), dict) else "is not a YAML mapping"
    except GpuyardError as error:
        return str(error).strip()


def _config(snapshot: Snapshot, exporter: VendorExporter) -> str | None:
    """Return the text of the exporter's configuration: the user's own, or else the generated one."""
    override = snapshot.references.get(("configMap", exporter.settings.config_map_override or ""))
    return override.data[exporter.config_key] if override else exporter.config


def _objects(snapshot: Snapshot, vendor: str, exporter: VendorExporter) -> Iterator[Json]:
    name = exporter_name(exporter)
    namespace = snapshot.installation.namespace
    if exporter.config and not exporter.settings.config_map_override:
        config_map = kinds.CONFIG_MAP.manifest(name, namespace, {})
        del config_map["spec"]
        yield config_map | {"data": {exporter.config_key: exporter.config}}
    modes = snapshot.modes - {Mode.NONE}
    if not snapshot.serves(kinds.RESOURCE_CLAIM_TEMPLATE):
        modes.discard(Mode.DRA)
    if Mode.DRA in modes:
        yield kinds.RESOURCE_CLAIM_TEMPLATE.manifest(name, namespace, _claim_on_every_gpu(vendor))
    for mode in sorted(modes):
        selector = exporter_labels(exporter) | {MODE_LABEL: mode.value}
        metadata = {"labels": selector, "annotations": _annotations(snapshot, exporter, f"{name}-{mode}")}
        spec = {
            "selector": {"matchLabels": selector},
            "updateStrategy": {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": "10%"}},
            "template": {"metadata": metadata, "spec": _pod(snapshot, vendor, exporter, mode)},
        }
        yield kinds.DAEMON_SET.manifest(f"{name}-{mode}", namespace, spec, exporter_labels(exporter))


def _claim_on_every_gpu(vendor: str) -> Json:
    request = {
        "deviceClassName": vendor_profiles()[vendor].driver,
        "allocationMode": "All",
        "adminAccess": True,
        "tolerations": [{"operator": "Exists", "effect": effect} for effect in ("NoSchedule", "NoExecute")],
    }
    return {
        "metadata": {"labels": MANAGED_BY},
        "spec": {"devices": {"requests": [{"name": "gpu", "exactly": request}]}},
    }


def _annotations(snapshot: Snapshot, exporter: VendorExporter, daemon_set_name: str) -> dict[str, str]:
    """An exporter reads its configuration and credentials only at start, so a change must roll its pods."""
    annotations = restart_annotation(snapshot.daemon_set(daemon_set_name))
    config = _config(snapshot, exporter)
    if config:
        annotations[exporter.config_annotation] = hashlib.sha256(config.encode()).hexdigest()
    used = [snapshot.references.get((kind, name)) for kind, name, _ in references.otlp_sources(snapshot.spec)]
    if exporter.pushes_otlp and used:
        annotations[f"{DOMAIN}/credentials-versions"] = ",".join(
            item.version if item else "" for item in used
        )
    return annotations


def _pod(snapshot: Snapshot, vendor: str, exporter: VendorExporter, mode: Mode) -> Json:
    mounts = list(exporter.container["volumeMounts"])
    volumes = list(exporter.volumes)
    if _config(snapshot, exporter):
        config_map = exporter.settings.config_map_override or exporter_name(exporter)
        mounts.append({"name": "config", "mountPath": exporter.config_folder, "readOnly": True})
        volumes.append({"name": "config", "configMap": {"name": config_map}})

    resources = dict(exporter.container["resources"])
    claims = []
    if mode is Mode.DRA:
        resources["claims"] = [{"name": _CLAIM}]
        claims.append({"name": _CLAIM, "resourceClaimTemplateName": exporter_name(exporter)})
    else:
        resources["limits"] = resources["limits"] | {exporter.resource: "1"}

    container = exporter.container | {
        "name": exporter.name,
        "image": exporter.settings.image,
        "resources": resources,
        "volumeMounts": mounts,
    }
    if exporter.loopback_port:
        account = metrics_proxy.ACCOUNT
        containers = [container, metrics_proxy.container(snapshot.installation, exporter)]
        volumes.append(metrics_proxy.TOKEN_VOLUME)
    else:
        account = NO_ACCESS_ACCOUNT
        container["ports"] = [{"name": METRICS_PORT_NAME, "containerPort": exporter.port}]
        container["readinessProbe"] = {"tcpSocket": {"port": METRICS_PORT_NAME}}
        containers = [container]

    agent = agent_scheduling.desired_scheduling(snapshot)
    exporter_affinity = exporter.settings.affinity.stored() if exporter.settings.affinity else {}
    return {
        "serviceAccountName": account,
        "automountServiceAccountToken": False,
        "imagePullSecrets": pull_secrets(snapshot.spec, snapshot.installation),
        "containers": containers,
        "volumes": volumes,
        "resourceClaims": claims,
        "nodeSelector": {**agent["nodeSelector"], **exporter.node_selector},
        "tolerations": agent["tolerations"],
        "affinity": _affinity(
            _node_requirements(snapshot, vendor, mode), agent["affinity"], exporter_affinity
        ),
    }


def _node_requirements(snapshot: Snapshot, vendor: str, mode: Mode) -> list[Json]:
    """Select the nodes that are in that mode, and whose agent has found a GPU of the vendor."""
    requirements: list[Json] = []
    if mode is snapshot.spec.resource_registration:
        other_modes = [other.value for other in Mode if other is not mode]
        requirements.append({"key": MODE_LABEL, "operator": "NotIn", "values": other_modes})
    else:
        requirements.append({"key": MODE_LABEL, "operator": "In", "values": [mode.value]})
    if snapshot.spec.inventory.node_labels:
        requirements.append({"key": f"{DOMAIN}/{vendor}.count", "operator": "Exists"})
    # The exporter holds the driver open, so it has to leave a node whose driver is about to be replaced.
    for key in (maintenance_mode_label(vendor), DRIVER_LOADING_LABEL):
        requirements.append({"key": key, "operator": "DoesNotExist"})
    return requirements


def _affinity(requirements: list[Json], agent_affinity: Json, exporter_affinity: Json) -> Json:
    """Return the exporter's affinity, narrowed to the nodes that also meet the agent's and `requirements`."""
    # A node needs to match only one term of a list. To require several lists, their terms are multiplied out.
    term_lists = [
        [{"matchExpressions": requirements}],
        required_node_terms(agent_affinity),
        required_node_terms(exporter_affinity),
    ]
    terms = []
    for combination in product(*filter(None, term_lists)):
        merged: Json = {"matchExpressions": [], "matchFields": []}
        for term in combination:
            for key in merged:
                merged[key] += term.get(key, ())
        terms.append(merged)
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    return exporter_affinity | {"nodeAffinity": exporter_affinity.get("nodeAffinity", {}) | required}


COMPONENT = Component(
    "VendorDaemonsReady",
    [kinds.CONFIG_MAP, kinds.RESOURCE_CLAIM_TEMPLATE, kinds.DAEMON_SET],
    plan,
    part=_PART,
)
