"""The file and the pod annotation in which NVSentinel, NVIDIA's fault detection system, looks up GPUs."""

METADATA_PATH = "/var/lib/nvsentinel/gpu_metadata.json"
DEVICES_ANNOTATION = "dgxc.nvidia.com/devices"
