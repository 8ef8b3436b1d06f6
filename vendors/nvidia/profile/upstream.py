"""The DeviceClasses, extended resources and node labels of NVIDIA's own DRA driver and GPU Operator."""

from gpuyard.domain.device_config import DeviceKind
from gpuyard.domain.partitions.layouts import MIG
from gpuyard.domain.validation_stages import PEER_TO_PEER_STAGE, RDMA_STAGE
from gpuyard.vendors.nvidia.profile.claim_config import API_VERSION, DEVICE_KINDS
from gpuyard.vendors.nvidia.profile.readings import VENDOR_ID
from gpuyard.vendors.nvidia.profile.stack_components import COMPONENTS, OPERATOR, SWITCH_PREFIX
from gpuyard.vendors.nvidia.profile.xids import HARMLESS
from gpuyard.vendors.upstream import DriverInjection, FeatureRule, PciMatch, UpstreamNames

DRIVER = "gpu.nvidia.com"
RESOURCE = "nvidia.com/gpu"
LAYOUT_LABEL = "nvidia.com/mig.config"
MONITORING_RESOURCE = "gpuyard.dev/nvidia-monitoring"
"""This name is ours. NVIDIA has none, as its exporter asks NVIDIA's runtime for every GPU."""

_PCI_MATCHES = (PciMatch(VENDOR_ID, (0x0300, 0x0302)),)

UPSTREAM = UpstreamNames(
    class_device_type="gpu",
    harmless_xids=HARMLESS,
    class_resource=RESOURCE,
    gpu_resources=[RESOURCE],
    plugin_resource_pattern=r"nvidia\.com/(gpu(\..+)?|mig-.+)",
    plugin_socket_pattern=r"nvidia-(gpu(\..+)?|mig-.+)\.sock",
    pci_matches=_PCI_MATCHES,
    feature_rules=(FeatureRule("nvidia.pci", {"nvidia.com/gpu.present": "true"}, _PCI_MATCHES),),
    driver_label_pattern=(
        r"nvidia\.com/(cuda\..+|(mig|mps)\.capable"
        r"|gpu\.(product|memory|count|family|machine|mode|clique|replicas|compute\..+))"
    ),
    passthrough_resources=["nvidia.com/pgpu"],
    partition_technology=MIG,
    partition_class=("mig.nvidia.com", "mig"),
    partition_resource_prefix="nvidia.com/mig-",
    layout_label=LAYOUT_LABEL,
    validation_stages=("cuda", PEER_TO_PEER_STAGE, RDMA_STAGE),
    driver_process_pattern=r"nvidia-(persiste|gridd|topology|imex|powerd).*|nv-fabricmanage",
    upgrade_label_pattern=r"nvidia\.com/gpu-driver-upgrade-state=pod-restart-required",
    pause_label_pattern=r"nvidia\.com/gpu\.deploy\..+=.*paused-for-.+",
    unpartitioned_layout="all-disabled",
    partition_profile_pattern=r"[0-9]{1,2}g\.[0-9]{1,4}gb([+-][a-z]{1,3}(\.[a-z]{1,3})?)?",
    node_label_prefixes=("nvidia.com/",),
    manual_label_prefixes=(SWITCH_PREFIX, LAYOUT_LABEL, "nvidia.com/device-plugin.config"),
    discovered_label_pattern=(
        r"nvidia\.com/((cuda|gfd|mps|vgpu)\..+|mig\.(capable|strategy)|mig-.+|gpu\.(?!deploy\.|workload\.).+)"
    ),
    node_taint=RESOURCE,
    stack_components=COMPONENTS,
    operator=OPERATOR,
    other_dra_drivers=("compute-domain.nvidia.com",),
    driver_injection=DriverInjection(
        cdi_annotation_prefix="nvidia.cdi.k8s.io",
        cdi_device="management.nvidia.com/gpu=all",
        runtime_env={"NVIDIA_VISIBLE_DEVICES": "all", "NVIDIA_DRIVER_CAPABILITIES": "utility"},
    ),
    oci_hook_file="oci-nvidia-hook.json",
    vfio_class="vfio.gpu.nvidia.com",
    vfio_device_type="vfio",
    mps_configs={
        form: {"apiVersion": API_VERSION, "kind": kind, "sharing": {"strategy": "MPS"}}
        for kind, form in DEVICE_KINDS.items()
        if form is not DeviceKind.VFIO
    },
)
