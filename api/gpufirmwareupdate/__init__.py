"""The GPUFirmwareUpdate resource, which flashes all GPUs of one model."""
