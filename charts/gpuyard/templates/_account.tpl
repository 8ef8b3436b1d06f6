{{/* Renders a ServiceAccount with its ClusterRole. The arguments are name, namespace, rules and, for a hook, annotations. */}}
{{- define "gpuyard.account" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .name }}
  namespace: {{ .namespace | quote }}
  {{- include "gpuyard.annotations" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .name }}
  {{- include "gpuyard.annotations" . }}
rules:
  {{- .rules | trim | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ .name }}
  {{- include "gpuyard.annotations" . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ .name }}}
subjects:
  - {kind: ServiceAccount, name: {{ .name }}, namespace: {{ .namespace | quote }}}
{{- end }}

{{/* Renders a Role in the namespace `in`, bound to `accounts` of `namespace`. It also takes name, rules and, for a hook, annotations. */}}
{{- define "gpuyard.role" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ .name }}
  namespace: {{ .in | quote }}
  {{- include "gpuyard.annotations" . }}
rules:
  {{- .rules | trim | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ .name }}
  namespace: {{ .in | quote }}
  {{- include "gpuyard.annotations" . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .name }}}
subjects:
  {{- range .accounts }}
  - {kind: ServiceAccount, name: {{ . }}, namespace: {{ $.namespace | quote }}}
  {{- end }}
{{- end }}

{{- define "gpuyard.annotations" -}}
{{- with .annotations }}
  annotations: {{ toJson . }}
{{- end }}
{{- end }}
