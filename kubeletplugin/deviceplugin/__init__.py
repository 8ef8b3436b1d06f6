"""Device plugin mode: GPUs as extended resources, for pods and clusters without DRA."""
