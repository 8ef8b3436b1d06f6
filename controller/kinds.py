"""The kinds of object that the controller reads or writes."""

from gpuyard.api.attributes import DOMAIN
from gpuyard.api.policy import crd
from gpuyard.kube.kinds import Kind

POLICY = Kind(f"{DOMAIN}/{crd.VERSION}", crd.KIND, crd.PLURAL)

CRD = Kind("apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions")
CONFIG_MAP = Kind("v1", "ConfigMap", "configmaps")
NAMESPACE = Kind("v1", "Namespace", "namespaces")
NODE = Kind("v1", "Node", "nodes")
POD = Kind("v1", "Pod", "pods")
CLAIM = Kind("resource.k8s.io/v1", "ResourceClaim", "resourceclaims")
SLICE = Kind("resource.k8s.io/v1", "ResourceSlice", "resourceslices")

DAEMON_SET = Kind("apps/v1", "DaemonSet", "daemonsets")
DEVICE_CLASS = Kind("resource.k8s.io/v1", "DeviceClass", "deviceclasses")
SERVICE = Kind("v1", "Service", "services")
SERVICE_MONITOR = Kind("monitoring.coreos.com/v1", "ServiceMonitor", "servicemonitors")
FEATURE_RULE = Kind("nfd.k8s-sigs.io/v1alpha1", "NodeFeatureRule", "nodefeaturerules")
FLAVOR = Kind("kueue.x-k8s.io/v1beta2", "ResourceFlavor", "resourceflavors")
CLUSTER_QUEUE = Kind("kueue.x-k8s.io/v1beta2", "ClusterQueue", "clusterqueues")
LOCAL_QUEUE = Kind("kueue.x-k8s.io/v1beta2", "LocalQueue", "localqueues")

IN_OWN_NAMESPACE = (DAEMON_SET, SERVICE, SERVICE_MONITOR)
MADE = (*IN_OWN_NAMESPACE, DEVICE_CLASS, FEATURE_RULE, FLAVOR, CLUSTER_QUEUE, LOCAL_QUEUE)

IMMUTABLE = {DAEMON_SET: "selector", SERVICE: "clusterIP", LOCAL_QUEUE: "clusterQueue"}
"""To change this field of the spec, an object is made anew."""
