"""The class, resources and NFD rules of Intel's operator."""

from collections.abc import Iterator

from gpuyard.api.partitions.shapes import SRIOV
from gpuyard.vendors.intel.models import ACCELERATOR_IDS, MODELS, VENDOR_ID, Model
from gpuyard.vendors.stack import FeatureRule, PciMatch, Stack

DRIVER = "gpu.intel.com"
KERNEL_DRIVERS = ("i915", "xe")
PCI_LABEL = "intel.feature.node.kubernetes.io/gpu-pci"
DRIVER_LABEL = "intel.feature.node.kubernetes.io/gpu"

_CARDS = (PciMatch(VENDOR_ID, (0x0300, 0x0380)), PciMatch(VENDOR_ID, (0x1200,), ACCELERATOR_IDS))


def product_label(model: Model) -> str:
    return model.product_name.removeprefix("Intel ").removeprefix("Data Center GPU ").replace(" ", "_")


def _product_rules() -> Iterator[FeatureRule]:
    for model in dict.fromkeys(MODELS.values()):
        if model.family.architecture in ("Xe2", "Xe3"):
            ids = [number for number, other in MODELS.items() if number and other == model]
            product = product_label(model)
            labels = {f"{DRIVER}/architecture": model.family.architecture, f"{DRIVER}/product": product}
            yield FeatureRule(f"intel.{product}", labels, [PciMatch(VENDOR_ID, (0x0300,), ids)])


STACK = Stack(
    class_type=None,
    class_resource="intel.com/gpu",
    resources=[f"{DRIVER}/{name}" for name in KERNEL_DRIVERS],
    plugin_resources=r"gpu\.intel\.com/(i915|xe)",
    plugin_sockets=r"gpu\.intel\.com-(i915|xe)\.sock",
    partitioning=SRIOV,
    stages=("device-query",),
    vfio_class="gpu-vfio.intel.com",
    cards=_CARDS,
    feature_rules=(
        FeatureRule("intel.pci", {PCI_LABEL: "true"}, _CARDS),
        FeatureRule("intel.driver", {DRIVER_LABEL: "true"}, _CARDS, KERNEL_DRIVERS),
        *_product_rules(),
    ),
    driver_labels=r"intel\.feature\.node\.kubernetes\.io/gpu",
)
