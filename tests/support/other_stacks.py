"""Builds DaemonSets like those of the vendors' operators and charts."""

SWITCH = "nvidia.com/gpu.deploy."
PLUGIN, DISCOVERY, MIG_MANAGER, DRIVER = (
    SWITCH + name for name in ("device-plugin", "gpu-feature-discovery", "mig-manager", "driver")
)
NAMES = {
    PLUGIN: "nvidia-device-plugin-daemonset",
    DISCOVERY: "gpu-feature-discovery",
    MIG_MANAGER: "nvidia-mig-manager",
    DRIVER: "nvidia-driver-daemonset",
}


def daemon_set(name, switch=None, image="none", containers=("main",), registers=False, **metadata):
    """With `registers`, its pods mount the kubelet's folder for device plugins."""
    pod = {"containers": [{"name": container, "image": image} for container in containers]}
    if switch:
        pod["nodeSelector"] = {switch: "true"}
    if registers:
        pod["volumes"] = [{"name": "plugins", "hostPath": {"path": "/var/lib/kubelet/device-plugins"}}]
    template = {"metadata": {"labels": {"app": name}}, "spec": pod}
    return {
        "metadata": {"name": name, "namespace": "gpu-operator"} | metadata,
        "spec": {"selector": {"matchLabels": {"app": name}}, "template": template},
    }


def operand(switch, **metadata):
    return daemon_set(NAMES[switch], switch, **metadata)
