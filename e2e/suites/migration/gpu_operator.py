"""The objects of an installed GPU Operator: its ClusterPolicy, and DaemonSets that obey its node labels."""

from e2e.sandbox.cluster_env import ClusterEnv
from e2e.sandbox.node_env import NodeEnv
from e2e.sandbox.peer_crds import PeerKind
from e2e.suites.migration.operands import RUNNING_FOLDER

NAMESPACE = "gpu-operator"
POLICY = "/apis/nvidia.com/v1/clusterpolicies/cluster-policy"
RUNTIME_CLASSES = "/apis/node.k8s.io/v1/runtimeclasses"
SWITCH_PREFIX = "nvidia.com/gpu.deploy."

_DAEMON_SETS = {
    "device-plugin": "nvidia-device-plugin-daemonset",
    "gpu-feature-discovery": "gpu-feature-discovery",
    "mig-manager": "nvidia-mig-manager",
    "dcgm-exporter": "nvidia-dcgm-exporter",
    "container-toolkit": "nvidia-container-toolkit-daemonset",
    "driver": "nvidia-driver-daemonset",
}
_TIME_SLICING = """\
version: v1
flags:
  migStrategy: none
sharing:
  timeSlicing:
    resources:
      - name: nvidia.com/gpu
        replicas: 10
"""
_SPEC = {
    "operator": {"runtimeClass": "nvidia"},
    "mig": {"strategy": "single"},
    "driver": {"enabled": True, "repository": "nvcr.io/nvidia", "image": "driver", "version": "570.86.15"},
    "toolkit": {"enabled": True},
    "devicePlugin": {"enabled": True, "config": {"name": "time-slicing-config"}},
    "gfd": {"enabled": True},
    "migManager": {"enabled": True},
    "dcgmExporter": {"enabled": True},
}


class _PolicyKind(PeerKind):
    plural = "clusterpolicies"


def install(env: ClusterEnv) -> None:
    api = env.api
    api.create("/api/v1/namespaces", {"metadata": {"name": NAMESPACE}})
    crd = _PolicyKind("nvidia.com/v1", "ClusterPolicy", False, tuple(_SPEC)).minimal_crd()
    api.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", crd)
    env.cluster.wait_for_crds("crd/clusterpolicies.nvidia.com")
    release = {"meta.helm.sh/release-name": "nvidia-stack", "meta.helm.sh/release-namespace": NAMESPACE}
    identity = {"apiVersion": "nvidia.com/v1", "kind": "ClusterPolicy"}
    collection, name = POLICY.rsplit("/", 1)
    policy = api.create(
        collection, identity | {"metadata": {"name": name, "annotations": release}, "spec": _SPEC}
    )
    api.patch(f"{POLICY}/status", {"status": {"namespace": NAMESPACE, "state": "ready"}})
    owned = {"ownerReferences": [identity | {"name": name, "uid": policy["metadata"]["uid"]}]}

    config_map = {"metadata": {"name": "time-slicing-config"}, "data": {"l4-ten": _TIME_SLICING}}
    api.create(f"/api/v1/namespaces/{NAMESPACE}/configmaps", config_map)
    api.create(RUNTIME_CLASSES, {"metadata": {"name": "nvidia", **owned}, "handler": "nvidia"})
    for switch, app in _DAEMON_SETS.items():
        template = {"metadata": {"labels": {"app": app}}, "spec": _pod_spec(switch)}
        daemon_set = {
            "metadata": {"name": app, "labels": {"app": app}, **owned},
            "spec": {"selector": {"matchLabels": {"app": app}}, "template": template},
        }
        api.create(f"/apis/apps/v1/namespaces/{NAMESPACE}/daemonsets", daemon_set)


def _pod_spec(switch: str) -> dict:
    file = f"/running/{switch}"
    container = {
        "name": "main",
        "image": "busybox:1.37",
        "command": ["sh", "-c", f"trap 'rm {file}; exit' TERM; touch {file}; sleep infinity & wait"],
        "volumeMounts": [{"name": "running", "mountPath": "/running"}],
    }
    folder = {"path": f"/var/lib/kubelet/{RUNNING_FOLDER}", "type": "DirectoryOrCreate"}
    return {
        "nodeSelector": {f"{SWITCH_PREFIX}{switch}": "true"},
        # This is the operator's only toleration, so its pods do not start while `migrate` taints a node.
        "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}],
        "hostNetwork": True,
        "automountServiceAccountToken": False,
        "containers": [container],
        "volumes": [{"name": "running", "hostPath": folder}],
    }


def switch_on(node: NodeEnv, *switches: str) -> None:
    node.set_labels({f"{SWITCH_PREFIX}{switch}": "true" for switch in switches})


def add_runtime_handler(node: NodeEnv) -> None:
    """Give containerd the handler `nvidia`, as the toolkit does."""
    runtimes = 'plugins."io.containerd.grpc.v1.cri".containerd.runtimes'
    with (node.sandbox.folder / "containerd.toml").open("a") as config:
        for handler in ("runc", "nvidia"):
            config.write(f'[{runtimes}.{handler}]\nruntime_type = "io.containerd.runc.v2"\n')
    node.sandbox.containerd.stop()
    node.sandbox.start_containerd()
