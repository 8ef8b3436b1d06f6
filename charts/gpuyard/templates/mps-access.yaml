{{- $home := .Release.Namespace }}
# The controller allocates the claims of its MPS pods and of the pods that validate an out-of-service GPU.
# It can change no claim's status in another namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpuyard-mps-allocator
  namespace: {{ quote $home }}
rules:
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/status]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpuyard-mps-allocator
  namespace: {{ quote $home }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpuyard-mps-allocator}
subjects:
  - {kind: ServiceAccount, name: gpuyard-controller, namespace: {{ quote $home }}}
---
# From 1.36, Kubernetes also requires this permission, and checks it only cluster-wide. By itself it allows nothing.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuyard-mps-allocator
rules:
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/binding]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuyard-mps-allocator
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuyard-mps-allocator}
subjects:
  - {kind: ServiceAccount, name: gpuyard-controller, namespace: {{ quote $home }}}
