"""What a GPUCordon is called, and which GPUs it means."""

KIND, PLURAL = "GPUCordon", "gpucordons"
CORDONED, DRAINED = "Cordoned", "Drained"
