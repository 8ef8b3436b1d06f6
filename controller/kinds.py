"""The kinds of object that the controller reads or writes."""

from gpuyard.kube.kinds import CLAIM as CLAIM
from gpuyard.kube.kinds import CORDON as CORDON
from gpuyard.kube.kinds import DEVICE_CLASS as DEVICE_CLASS
from gpuyard.kube.kinds import DRIVER as DRIVER
from gpuyard.kube.kinds import FIRMWARE as FIRMWARE
from gpuyard.kube.kinds import GPU_CLASS as GPU_CLASS
from gpuyard.kube.kinds import LAYOUT as LAYOUT
from gpuyard.kube.kinds import NODE as NODE
from gpuyard.kube.kinds import PHYSICAL_GPU as PHYSICAL_GPU
from gpuyard.kube.kinds import POD as POD
from gpuyard.kube.kinds import POLICY as POLICY
from gpuyard.kube.kinds import RECOVERY as RECOVERY
from gpuyard.kube.kinds import SLICE as SLICE
from gpuyard.kube.kinds import Kind

CRD = Kind("apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions")
CONFIG_MAP = Kind("v1", "ConfigMap", "configmaps")
NAMESPACE = Kind("v1", "Namespace", "namespaces")
SECRET = Kind("v1", "Secret", "secrets")
ACCOUNT = Kind("v1", "ServiceAccount", "serviceaccounts")
DEPLOYMENT = Kind("apps/v1", "Deployment", "deployments")
JOB = Kind("batch/v1", "Job", "jobs")
OURS = (POLICY, PHYSICAL_GPU, CORDON, LAYOUT, GPU_CLASS, DRIVER, FIRMWARE, RECOVERY)

RUNTIME_CLASS = Kind("node.k8s.io/v1", "RuntimeClass", "runtimeclasses")
MODULE = Kind("kmm.sigs.x-k8s.io/v1beta1", "Module", "modules")
DAEMON_SET = Kind("apps/v1", "DaemonSet", "daemonsets")
CLAIM_TEMPLATE = Kind("resource.k8s.io/v1", "ResourceClaimTemplate", "resourceclaimtemplates")
SERVICE = Kind("v1", "Service", "services")
SERVICE_MONITOR = Kind("monitoring.coreos.com/v1", "ServiceMonitor", "servicemonitors")
ALERT_RULE = Kind("monitoring.coreos.com/v1", "PrometheusRule", "prometheusrules")
FEATURE_RULE = Kind("nfd.k8s-sigs.io/v1alpha1", "NodeFeatureRule", "nodefeaturerules")
FLAVOR = Kind("kueue.x-k8s.io/v1beta2", "ResourceFlavor", "resourceflavors")
CLUSTER_QUEUE = Kind("kueue.x-k8s.io/v1beta2", "ClusterQueue", "clusterqueues")
LOCAL_QUEUE = Kind("kueue.x-k8s.io/v1beta2", "LocalQueue", "localqueues")

IN_OWN_NAMESPACE = (CLAIM_TEMPLATE, CONFIG_MAP, DAEMON_SET, SERVICE, SERVICE_MONITOR, ALERT_RULE, MODULE)
MADE = (*IN_OWN_NAMESPACE, DEVICE_CLASS, RUNTIME_CLASS, FEATURE_RULE, FLAVOR, CLUSTER_QUEUE, LOCAL_QUEUE)

IMMUTABLE = {DAEMON_SET: "selector", SERVICE: "clusterIP", LOCAL_QUEUE: "clusterQueue"}
"""To change this field of the spec, an object is made anew."""
