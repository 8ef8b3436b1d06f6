"""The device plugin, which advertises GPUs as extended resources for pods and clusters without DRA."""
