"""Where NVSentinel looks for what its metadata collector writes."""

METADATA_PATH = "/var/lib/nvsentinel/gpu_metadata.json"
DEVICES_ANNOTATION = "dgxc.nvidia.com/devices"
