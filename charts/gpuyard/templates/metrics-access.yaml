{{- $home := .Release.Namespace }}
# Whoever has this role gets the names of tenants' pods in the GPUs' metrics. The subresource is not served,
# so the role allows nothing on the API server.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuyard-metrics-reader
rules:
  - apiGroups: [gpuyard.dev]
    resources: [physicalgpus/metrics]
    verbs: [get]
---
# The ServiceMonitors scrape as this account. Its token travels in plain HTTP, so give it no other role.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpuyard-metrics-reader
  namespace: {{ quote $home }}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuyard-metrics-reader
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuyard-metrics-reader}
subjects:
  - {kind: ServiceAccount, name: gpuyard-metrics-reader, namespace: {{ quote $home }}}
---
# Kubernetes puts a token into this Secret, and revokes it when the Secret is deleted.
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: gpuyard-metrics-reader
  namespace: {{ quote $home }}
  annotations:
    kubernetes.io/service-account.name: gpuyard-metrics-reader
---
# The proxy in front of DCGM Exporter checks its callers with this account. The exporter itself gets no token.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpuyard-metrics-proxy
  namespace: {{ quote $home }}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuyard-metrics-proxy
rules:
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuyard-metrics-proxy
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuyard-metrics-proxy}
subjects:
  - {kind: ServiceAccount, name: gpuyard-metrics-proxy, namespace: {{ quote $home }}}
{{- if .Values.openshift.enabled }}
---
{{ include "gpuyard.role" (dict "name" "gpuyard-metrics-proxy-scc" "in" $home "namespace" $home "accounts" (list "gpuyard-metrics-proxy") "rules" (include "gpuyard.sccRules" .)) }}
{{- end }}
