apiVersion: v1
kind: Namespace
metadata:
  name: gpuid
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpuid
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuid
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  # An exec over a WebSocket begins with a GET.
  - {apiGroups: [""], resources: [pods/exec], verbs: [get, create]}
  - {apiGroups: [""], resources: [nodes], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuid
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuid}
subjects: [{kind: ServiceAccount, name: gpuid}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpuid
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpuid
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpuid}
subjects: [{kind: ServiceAccount, name: gpuid}]
