"""The CRDs of the projects that gpuyard works with: Kueue, NFD, KMM and the Prometheus Operator.

The repository holds no copy of them. The tests use a project's own CRD if it is in `UPSTREAM_FOLDER`, and
otherwise a minimal one from this module.
"""

import os
from dataclasses import dataclass
from pathlib import Path

import yaml

from e2e.sandbox.programs import PROJECT
from gpuyard.api.json_types import Json

UPSTREAM_FOLDER = Path(os.environ.get("PEER_CRDS") or PROJECT.parent / "shared/data/crds")
"""Each file is named as controller-gen names it, such as kueue.x-k8s.io_localqueues.yaml."""

_ANYTHING = {"x-kubernetes-preserve-unknown-fields": True}


@dataclass(frozen=True)
class PeerKind:
    api_version: str
    kind: str
    namespaced: bool
    spec_fields: tuple[str, ...]
    """The minimal CRD drops any other field of the spec, and takes anything inside these."""

    @property
    def group(self) -> str:
        return self.api_version.partition("/")[0]

    @property
    def plural(self) -> str:
        return f"{self.kind.lower()}s"

    def crd(self) -> Json:
        upstream = UPSTREAM_FOLDER / f"{self.group}_{self.plural}.yaml"
        if upstream.exists():
            return dict(yaml.load(upstream.read_bytes(), yaml.CSafeLoader))
        return self.minimal_crd()

    def minimal_crd(self) -> Json:
        spec = {"type": "object", "properties": dict.fromkeys(self.spec_fields, _ANYTHING)}
        schema = {"type": "object", "properties": {"spec": spec, "status": _ANYTHING}}
        version = {
            "name": self.api_version.partition("/")[2],
            "served": True,
            "storage": True,
            "schema": {"openAPIV3Schema": schema},
            "subresources": {"status": {}},
        }
        return {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"{self.plural}.{self.group}"},
            "spec": {
                "group": self.group,
                "scope": "Namespaced" if self.namespaced else "Cluster",
                "names": {"kind": self.kind, "plural": self.plural},
                "versions": [version],
            },
        }


_KUEUE_API = "kueue.x-k8s.io/v1beta2"
_MONITORING_API = "monitoring.coreos.com/v1"

KUEUE_CRDS = (
    PeerKind(_KUEUE_API, "ResourceFlavor", False, ("nodeLabels", "tolerations")),
    PeerKind(
        _KUEUE_API, "ClusterQueue", False, ("cohortName", "namespaceSelector", "resourceGroups", "stopPolicy")
    ),
    PeerKind(_KUEUE_API, "LocalQueue", True, ("clusterQueue",)),
)
NFD_CRDS = (PeerKind("nfd.k8s-sigs.io/v1alpha1", "NodeFeatureRule", False, ("rules",)),)
KMM_CRDS = (
    PeerKind(
        "kmm.sigs.x-k8s.io/v1beta1",
        "Module",
        True,
        ("imageRepoSecret", "moduleLoader", "selector", "tolerations"),
    ),
)
SERVICE_MONITOR = PeerKind(
    _MONITORING_API, "ServiceMonitor", True, ("endpoints", "jobLabel", "namespaceSelector", "selector")
)
PROMETHEUS_CRDS = (SERVICE_MONITOR, PeerKind(_MONITORING_API, "PrometheusRule", True, ("groups",)))
ALL_PEER_CRDS = (*KUEUE_CRDS, *NFD_CRDS, *KMM_CRDS, *PROMETHEUS_CRDS)
