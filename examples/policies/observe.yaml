# Only observes the GPUs, while a vendor's own stack gives them to pods.
# To move a node over to gpuyard, label it gpuyard.dev/mode=dra.
apiVersion: gpuyard.dev/v1alpha1
kind: ClusterPolicy
metadata:
  name: default
spec:
  resourceRegistration: none
