"""Reduces a pod's spec to what decides which nodes it can run on."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import cast

from gpuyard.allocator.device import parse_amount
from gpuyard.allocator.device_plugins import vendor_of
from gpuyard.api.json_types import Json
from gpuyard.cli.kubectl.shared.runtime_classes import needs_toolkit
from gpuyard.kube.objects import Container, PodSpec, ResourceClaimSpec, RuntimeClass, Toleration
from gpuyard.kube.pods import extended_resources
from gpuyard.kube.scheduling import required_node_terms
from gpuyard.vendors.maintenance_lookup import toolkit_provider

KUBERNETES_TAINT_PREFIX = "node.kubernetes.io/"
MILLI = 1000
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


@dataclass(frozen=True, eq=False)
class PodNeeds:
    """A `NeedsReader` returns one object for all pods that are alike, so each is judged once."""

    node_selector: Mapping[str, str]
    terms: list[Json]
    """The terms of the required node affinity, of which one has to match."""
    node_name: str | None
    tolerations: list[Toleration]
    resources: Mapping[str, int]
    """What the pod needs at its peak. CPU and memory are in thousandths, and the others in whole units."""
    several_in_one_container: list[str]
    """The extended resources of which a single container asks for more than one."""
    topology_keys: Mapping[str, bool]
    """The labels by which pods are spread or gathered, each with whether a node has to have it."""
    claims: Mapping[str, ResourceClaimSpec | None]
    """By the pod's name for each. None stands for one that does not exist."""
    runtime_class: str | None
    needs_toolkit: bool
    """Whether a container asks for GPUs only through the variable of the vendor's container toolkit."""

    @property
    def label_requirements(self) -> list[Json]:
        selected = [{"key": key, "operator": "In", "values": [v]} for key, v in self.node_selector.items()]
        return selected + [each for term in self.terms for each in term.get("matchExpressions", ())]


@dataclass(frozen=True)
class NeedsReader:
    claims: Mapping[tuple[str, str], ResourceClaimSpec] = field(default_factory=dict)
    """By namespace and name, like `claim_templates`."""
    claim_templates: Mapping[tuple[str, str], ResourceClaimSpec] = field(default_factory=dict)
    runtime_classes: Mapping[str, RuntimeClass] = field(default_factory=dict)
    _known: dict[str, PodNeeds] = field(default_factory=dict)

    def read(self, namespace: str, spec: PodSpec, *, pinned: bool) -> PodNeeds:
        """`pinned` says that `nodeName` comes from the manifest, and not from the scheduler."""
        # Admission adds a RuntimeClass's selector and tolerations to each pod, but not to a template.
        runtime_class = self.runtime_classes.get(spec.get("runtimeClassName", ""))
        added: Json = runtime_class.get("scheduling", {}) if runtime_class else {}
        containers = [*spec.get("initContainers", ()), *spec["containers"]]
        resources = extended_resources(spec)
        needs = PodNeeds(
            node_selector=added.get("nodeSelector", {}) | spec.get("nodeSelector", {}),
            terms=required_node_terms(spec.get("affinity", {})),
            node_name=spec.get("nodeName") if pinned else None,
            # Admission also adds tolerations that only delay an eviction, and those place no pod.
            tolerations=[
                toleration
                for toleration in (*spec.get("tolerations", ()), *added.get("tolerations", ()))
                if not (
                    "tolerationSeconds" in toleration
                    and toleration.get("key", "").startswith(KUBERNETES_TAINT_PREFIX)
                )
            ],
            resources=resources | {name: peak for name in ("cpu", "memory") if (peak := _peak(spec, name))},
            several_in_one_container=[
                name for name in resources if any(_request(each, name) > 1 for each in containers)
            ],
            topology_keys=_topology_keys(spec),
            claims=dict(self._claims_of(namespace, spec)),
            runtime_class=spec.get("runtimeClassName"),
            needs_toolkit=needs_toolkit(spec) or _leaves_gpus_to_its_image(spec),
        )
        return self._known.setdefault(json.dumps(vars(needs), sort_keys=True), needs)

    def _claims_of(self, namespace: str, spec: PodSpec) -> Iterator[tuple[str, ResourceClaimSpec | None]]:
        for entry in spec.get("resourceClaims", ()):
            if template := entry.get("resourceClaimTemplateName"):
                yield entry["name"], self.claim_templates.get((namespace, template))
            else:
                yield entry["name"], self.claims.get((namespace, entry.get("resourceClaimName", "")))


def _leaves_gpus_to_its_image(spec: PodSpec) -> bool:
    """The CUDA images set the toolkit's variable, so naming its runtime is enough to get all GPUs."""
    toolkit = toolkit_provider()
    if spec.get("runtimeClassName") not in toolkit.handlers or spec.get("resourceClaims"):
        return False
    variables = (variable["name"] for each in spec["containers"] for variable in each.get("env", ()))
    return toolkit.devices_variable not in variables and not any(map(vendor_of, extended_resources(spec)))


def _topology_keys(spec: PodSpec) -> dict[str, bool]:
    affinity = spec.get("affinity", {})
    spread = cast(Json, spec).get("topologySpreadConstraints", ())
    required = [
        *(constraint for constraint in spread if constraint["whenUnsatisfiable"] == "DoNotSchedule"),
        *affinity.get("podAffinity", {}).get(REQUIRED, ()),
    ]
    keys = {term["topologyKey"]: False for term in affinity.get("podAntiAffinity", {}).get(REQUIRED, ())}
    return keys | {term["topologyKey"]: True for term in required}


def _peak(spec: PodSpec, resource: str) -> int:
    running = peak = Decimal()
    for container in spec.get("initContainers", ()):
        peak = max(peak, running + _request(container, resource))
        if container.get("restartPolicy") == "Always":
            running += _request(container, resource)
    running += sum(_request(container, resource) for container in spec["containers"])
    of_pod = _request(cast(Container, spec), resource)
    return math.ceil(max(peak, running, of_pod) * MILLI)


def _request(container: Container, resource: str) -> Decimal:
    resources = container.get("resources", {})
    amounts = {**resources.get("limits", {}), **resources.get("requests", {})}
    return parse_amount(str(amounts.get(resource, 0)))
