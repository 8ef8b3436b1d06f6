# Advertises every vendor's GPUs through DRA, on every Linux node.
apiVersion: gpuyard.dev/v1alpha1
kind: ClusterPolicy
metadata:
  name: default
spec:
  resourceRegistration: dra
