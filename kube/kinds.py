"""The kinds of object that gpuyard uses, and the paths at which the API server has them."""

from dataclasses import dataclass
from typing import Generic

from gpuyard.api.gpuclass import names as gpuclass
from gpuyard.api.gpucordon import names as gpucordon
from gpuyard.api.gpuhealthrecord import names as healthrecord
from gpuyard.api.gpupartitionlayout import names as layout
from gpuyard.api.gpuremediation import names as remediation
from gpuyard.api.json_types import Json
from gpuyard.api.names import DOMAIN
from gpuyard.api.physicalgpu import names as physicalgpu
from gpuyard.kube.client import ResourcePath, path_segment
from gpuyard.kube.objects import (
    ConfigMap,
    DaemonSet,
    Deployment,
    DeviceClass,
    Event,
    GenericObject,
    Job,
    KubeObject,
    Node,
    ObjectT_co,
    Pod,
    ResourceClaim,
    ResourceSlice,
    RuntimeClass,
    Secret,
)


def is_terminating(item: KubeObject) -> bool:
    """Return whether the object was deleted, and remains only for a finalizer or a grace period."""
    return "deletionTimestamp" in item["metadata"]


@dataclass(frozen=True)
class Kind(Generic[ObjectT_co]):
    """The type parameter is the type of the objects that the client returns for this kind's paths."""

    api_version: str
    name: str
    plural: str

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    @property
    def version(self) -> str:
        return self.api_version.rpartition("/")[2]

    def path(self, namespace: str | None = None, name: str | None = None) -> ResourcePath[ObjectT_co]:
        """Return the path of one object or, without `name`, of the collection."""
        path = f"/apis/{self.api_version}" if self.group else f"/api/{self.version}"
        if namespace:
            path += f"/namespaces/{path_segment(namespace)}"
        path += f"/{self.plural}"
        if name:
            path += f"/{path_segment(name)}"
        return ResourcePath(path)

    def manifest(
        self, name: str, namespace: str | None, spec: Json, labels: dict[str, str] | None = None
    ) -> Json:
        metadata = {"name": name, "labels": labels or {}}
        if namespace:
            metadata["namespace"] = namespace
        return {"apiVersion": self.api_version, "kind": self.name, "metadata": metadata, "spec": spec}


CONFIG_MAP = Kind[ConfigMap]("v1", "ConfigMap", "configmaps")
EVENT = Kind[Event]("v1", "Event", "events")
NAMESPACE = Kind[GenericObject]("v1", "Namespace", "namespaces")
NODE = Kind[Node]("v1", "Node", "nodes")
POD = Kind[Pod]("v1", "Pod", "pods")
SECRET = Kind[Secret]("v1", "Secret", "secrets")
SERVICE = Kind[GenericObject]("v1", "Service", "services")
SERVICE_ACCOUNT = Kind[GenericObject]("v1", "ServiceAccount", "serviceaccounts")
CRD = Kind[GenericObject]("apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions")
DAEMON_SET = Kind[DaemonSet]("apps/v1", "DaemonSet", "daemonsets")
DEPLOYMENT = Kind[Deployment]("apps/v1", "Deployment", "deployments")
JOB = Kind[Job]("batch/v1", "Job", "jobs")
LEASE = Kind[GenericObject]("coordination.k8s.io/v1", "Lease", "leases")
POD_DISRUPTION_BUDGET = Kind[GenericObject]("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets")
RUNTIME_CLASS = Kind[RuntimeClass]("node.k8s.io/v1", "RuntimeClass", "runtimeclasses")

_DRA = "resource.k8s.io/v1"
DEVICE_CLASS = Kind[DeviceClass](_DRA, "DeviceClass", "deviceclasses")
RESOURCE_CLAIM = Kind[ResourceClaim](_DRA, "ResourceClaim", "resourceclaims")
RESOURCE_CLAIM_TEMPLATE = Kind[GenericObject](_DRA, "ResourceClaimTemplate", "resourceclaimtemplates")
RESOURCE_SLICE = Kind[ResourceSlice](_DRA, "ResourceSlice", "resourceslices")
TAINT_RULE_VERSIONS = tuple(
    Kind[GenericObject](f"resource.k8s.io/{version}", "DeviceTaintRule", "devicetaintrules")
    for version in ("v1", "v1beta2", "v1alpha3")
)

_GPUYARD = f"{DOMAIN}/v1alpha1"
CLUSTER_POLICY = Kind[GenericObject](_GPUYARD, "ClusterPolicy", "clusterpolicies")
GPU_CLASS = Kind[GenericObject](_GPUYARD, gpuclass.KIND, gpuclass.PLURAL)
GPU_CORDON = Kind[GenericObject](_GPUYARD, gpucordon.KIND, gpucordon.PLURAL)
GPU_DRIVER = Kind[GenericObject](_GPUYARD, "GPUDriver", "gpudrivers")
GPU_FIRMWARE_UPDATE = Kind[GenericObject](_GPUYARD, "GPUFirmwareUpdate", "gpufirmwareupdates")
GPU_HEALTH_RECORD = Kind[GenericObject](_GPUYARD, healthrecord.KIND, healthrecord.PLURAL)
GPU_PARTITION_LAYOUT = Kind[GenericObject](_GPUYARD, layout.KIND, layout.PLURAL)
GPU_RECOVERY_PLAN = Kind[GenericObject](_GPUYARD, "GPURecoveryPlan", "gpurecoveryplans")
GPU_REMEDIATION = Kind[GenericObject](_GPUYARD, remediation.KIND, remediation.PLURAL)
PHYSICAL_GPU = Kind[GenericObject](_GPUYARD, physicalgpu.KIND, physicalgpu.PLURAL)

# These kinds belong to other projects, whose CRDs a cluster may not have.
GPU_OPERATOR_POLICY = Kind[GenericObject]("nvidia.com/v1", "ClusterPolicy", "clusterpolicies")
KMM_MODULE = Kind[GenericObject]("kmm.sigs.x-k8s.io/v1beta1", "Module", "modules")
NODE_FEATURE_RULE = Kind[GenericObject]("nfd.k8s-sigs.io/v1alpha1", "NodeFeatureRule", "nodefeaturerules")
PROMETHEUS_RULE = Kind[GenericObject]("monitoring.coreos.com/v1", "PrometheusRule", "prometheusrules")
SERVICE_MONITOR = Kind[GenericObject]("monitoring.coreos.com/v1", "ServiceMonitor", "servicemonitors")
CLUSTER_QUEUE = Kind[GenericObject]("kueue.x-k8s.io/v1beta2", "ClusterQueue", "clusterqueues")
LOCAL_QUEUE = Kind[GenericObject]("kueue.x-k8s.io/v1beta2", "LocalQueue", "localqueues")
RESOURCE_FLAVOR = Kind[GenericObject]("kueue.x-k8s.io/v1beta2", "ResourceFlavor", "resourceflavors")
