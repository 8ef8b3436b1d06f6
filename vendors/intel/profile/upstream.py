"""The DeviceClasses, extended resources and NFD rules of Intel's own Kubernetes components."""

from collections.abc import Iterator

from gpuyard.domain.partitions.layouts import SRIOV
from gpuyard.vendors.intel.profile.models import ACCELERATOR_IDS, MODELS, VENDOR_ID, Model
from gpuyard.vendors.stack_components import ADVERTISES_GPUS, Role, StackComponent
from gpuyard.vendors.upstream import FeatureRule, PciMatch, UpstreamNames

DRIVER = "gpu.intel.com"
KERNEL_DRIVERS = ("i915", "xe")
PCI_LABEL = "intel.feature.node.kubernetes.io/gpu-pci"
DRIVER_LABEL = "intel.feature.node.kubernetes.io/gpu"

_PCI_MATCHES = (PciMatch(VENDOR_ID, (0x0300, 0x0380)), PciMatch(VENDOR_ID, (0x1200,), ACCELERATOR_IDS))
# Intel's operator has no labels that take a component off one node.
_COMPONENTS = (
    StackComponent(Role.DEVICE_PLUGIN, "intel-gpu-plugin", app="intel-gpu-plugin", clash=ADVERTISES_GPUS),
    StackComponent(
        Role.DRA_DRIVER,
        "intel-gpu-resource-driver",
        app="intel-gpu-resource-driver-kubelet-plugin",
        clash=ADVERTISES_GPUS,
    ),
    StackComponent(
        Role.EXPORTER,
        "xpu-?manager|xpumd",
        app="intel-xpumanager",
        clash="exports series of the same names, so sums count each GPU twice",
    ),
)


def product_label(model: Model) -> str:
    return model.product_name.removeprefix("Intel ").removeprefix("Data Center GPU ").replace(" ", "_")


def _product_rules() -> Iterator[FeatureRule]:
    for model in dict.fromkeys(MODELS.values()):
        if model.family.architecture in ("Xe2", "Xe3"):
            ids = [number for number, other in MODELS.items() if number and other == model]
            product = product_label(model)
            labels = {f"{DRIVER}/architecture": model.family.architecture, f"{DRIVER}/product": product}
            yield FeatureRule(f"intel.{product}", labels, [PciMatch(VENDOR_ID, (0x0300,), ids)])


UPSTREAM = UpstreamNames(
    class_resource="intel.com/gpu",
    gpu_resources=[f"{DRIVER}/{name}" for name in KERNEL_DRIVERS],
    plugin_resource_pattern=r"gpu\.intel\.com/(i915|xe)",
    plugin_socket_pattern=r"gpu\.intel\.com-(i915|xe)\.sock",
    partition_technology=SRIOV,
    validation_stages=("device-query",),
    partition_profile_pattern="vf",
    node_label_prefixes=(f"{DRIVER}/", "intel.feature.node.kubernetes.io/"),
    stack_components=_COMPONENTS,
    vfio_drivers=("vfio-pci", "xe-vfio-pci"),
    vfio_class="gpu-vfio.intel.com",
    pci_matches=_PCI_MATCHES,
    feature_rules=(
        FeatureRule("intel.pci", {PCI_LABEL: "true"}, _PCI_MATCHES),
        FeatureRule("intel.driver", {DRIVER_LABEL: "true"}, _PCI_MATCHES, KERNEL_DRIVERS),
        *_product_rules(),
    ),
    driver_label_pattern=r"intel\.feature\.node\.kubernetes\.io/gpu",
)
