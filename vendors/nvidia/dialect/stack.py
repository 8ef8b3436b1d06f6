"""The class, resource and node labels of NVIDIA's DRA driver and GPU Operator."""

from gpuyard.vendors.nvidia.readings import VENDOR_ID
from gpuyard.vendors.stack import FeatureRule, PciMatch, Stack

DRIVER = "gpu.nvidia.com"
RESOURCE = "nvidia.com/gpu"
MONITORING_RESOURCE = "gpuyard.dev/nvidia-monitoring"
"""NVIDIA has none: its exporter asks its own runtime for every GPU."""

_CARDS = (PciMatch(VENDOR_ID, (0x0300, 0x0302)),)

STACK = Stack(
    class_type="gpu",
    class_resource=RESOURCE,
    resources=[RESOURCE],
    plugin_resources=r"nvidia\.com/(gpu(\..+)?|mig-.+)",
    plugin_sockets=r"nvidia-(gpu(\..+)?|mig-.+)\.sock",
    cards=_CARDS,
    feature_rules=(FeatureRule("nvidia.pci", {"nvidia.com/gpu.present": "true"}, _CARDS),),
    driver_labels=(
        r"nvidia\.com/(cuda\..+|(mig|mps)\.capable"
        r"|gpu\.(product|memory|count|family|machine|mode|clique|replicas|compute\..+))"
    ),
    passthrough_resources=["nvidia.com/pgpu"],
)
