apiVersion: v2
name: gpuyard
description: One Kubernetes DRA driver and operator for NVIDIA and Intel GPUs
type: application
annotations:
  artifacthub.io/license: Apache-2.0
version: 0.1.0
appVersion: 0.1.0
# The chart needs ValidatingAdmissionPolicies, and tokens that carry the node's name. DRA itself needs 1.34.2.
kubeVersion: ">=1.31.0-0"
