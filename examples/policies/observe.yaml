# Beside a vendor's own stack. Label a node gpuyard.dev/mode=dra to move it over.
apiVersion: gpuyard.dev/v1alpha1
kind: ClusterPolicy
metadata:
  name: default
spec:
  resourceRegistration: none
