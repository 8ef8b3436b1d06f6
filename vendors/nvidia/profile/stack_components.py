"""The per-node components of NVIDIA's GPU Operator, of its standalone charts and of the clouds' add-ons."""

from gpuyard.vendors.stack_components import ADVERTISES_GPUS, OperatorConventions, Role, StackComponent

SWITCH_PREFIX = "nvidia.com/gpu.deploy."
OPERATOR = OperatorConventions(
    api_group="nvidia.com",
    gpu_node_labels=[
        f"feature.node.kubernetes.io/pci-{ids}.present" for ids in ("10de", "0300_10de", "0302_10de")
    ],
    opt_out_label=f"{SWITCH_PREFIX}operands",
)

_HOLDS_GPUS = "keeps the GPUs open, which blocks resets and changes of the MIG mode"
_EXPORTS = "keeps the GPUs open, and exports the same DCGM_* series, so sums count each GPU twice"
_SERVES_VMS = "gives the GPUs to virtual machines without the agent's knowledge"
_DRA_DRIVER_NAMES = "nvidia.*dra-driver|dra-driver-(nvidia-)?gpu"


def _operand(role: Role, switch: str, app: str, clash: str | None = None, names: str = "") -> StackComponent:
    """The operator names a DaemonSet like its label `app`. `names` matches the other distributions too."""
    return StackComponent(role, names or app, SWITCH_PREFIX + switch, app, clash)


# The first match counts. One image has the device plugin, the MPS daemon and feature discovery, and their
# chart gives all three names that contain `nvidia-device-plugin`, so the device plugin comes after them.
COMPONENTS = (
    _operand(
        Role.MPS_DAEMON,
        "device-plugin",
        "nvidia-device-plugin-mps-control-daemon",
        "sets the GPUs' compute mode, so that only its own clients can use them",
        names="mps-control-daemon",
    ),
    _operand(
        Role.FEATURE_DISCOVERY,
        "gpu-feature-discovery",
        "gpu-feature-discovery",
        "writes the same node labels, from settings of its own",
    ),
    _operand(
        Role.SANDBOX_DEVICE_PLUGIN,
        "kata-sandbox-device-plugin",
        "nvidia-kata-sandbox-device-plugin-daemonset",
        _SERVES_VMS,
    ),
    _operand(
        Role.SANDBOX_DEVICE_PLUGIN,
        "sandbox-device-plugin",
        "nvidia-sandbox-device-plugin-daemonset",
        _SERVES_VMS,
        names="nvidia-sandbox-device-plugin|kubevirt-gpu-device-plugin",
    ),
    _operand(
        Role.DEVICE_PLUGIN,
        "device-plugin",
        "nvidia-device-plugin-daemonset",
        ADVERTISES_GPUS,
        names="nvidia.*device-plugin",
    ),
    # With its GPUs turned off, NVIDIA's DRA driver serves only compute domains, under another driver name.
    StackComponent(Role.COMPUTE_DOMAIN_DRIVER, _DRA_DRIVER_NAMES, only_container="compute-domains"),
    _operand(
        Role.VALIDATOR,
        "dra-validator",
        "nvidia-dra-validator",
        "holds a claim on the GPUs, which only the driver that prepared it can release",
    ),
    _operand(
        Role.DRA_DRIVER, "dra-driver", "nvidia-dra-driver-kubelet-plugin", ADVERTISES_GPUS, _DRA_DRIVER_NAMES
    ),
    _operand(
        Role.MIG_MANAGER,
        "mig-manager",
        "nvidia-mig-manager",
        "acts on nvidia.com/mig.config too, and undoes the agent's MIG instances",
        names="nvidia-mig-manager|k8s-mig-manager",
    ),
    _operand(Role.EXPORTER, "dcgm-exporter", "nvidia-dcgm-exporter", _EXPORTS, names="dcgm-exporter"),
    _operand(Role.EXPORTER, "dcgm-exporter-dra", "nvidia-dcgm-exporter-dra", _EXPORTS),
    _operand(Role.DCGM, "dcgm", "nvidia-dcgm", _HOLDS_GPUS, names="nvidia-dcgm|/dcgm[:@]"),
    _operand(Role.DCGM, "dcgm-dra", "nvidia-dcgm-dra", _HOLDS_GPUS),
    _operand(Role.NODE_STATUS_EXPORTER, "node-status-exporter", "nvidia-node-status-exporter"),
    _operand(Role.SANDBOX_VALIDATOR, "sandbox-validator", "nvidia-sandbox-validator"),
    # The operator's upgrade of its driver waits for this pod, so it has to stay as long as that driver does.
    _operand(Role.VALIDATOR, "operator-validator", "nvidia-operator-validator"),
    _operand(Role.VFIO_MANAGER, "vfio-manager", "nvidia-vfio-manager", "binds the GPUs to vfio-pci"),
    _operand(Role.VGPU_DEVICE_MANAGER, "vgpu-device-manager", "nvidia-vgpu-device-manager", _SERVES_VMS),
    _operand(Role.VGPU_MANAGER, "vgpu-manager", "nvidia-vgpu-manager-daemonset", names="nvidia-vgpu-manager"),
    _operand(Role.KATA_MANAGER, "kata-manager", "nvidia-kata-manager"),
    _operand(Role.CC_MANAGER, "cc-manager", "nvidia-cc-manager", "resets the GPUs to change their mode"),
    _operand(Role.TOOLKIT, "container-toolkit", "nvidia-container-toolkit-daemonset"),
    _operand(
        Role.DRIVER, "driver", "nvidia-driver-daemonset", names="nvidia-driver-(daemonset|installer|ctr)"
    ),
)
