{{- define "gpuyard.agentRules" }}
- apiGroups: [resource.k8s.io]
  resources: [resourceslices]
  verbs: [list, watch, create, update, delete]
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims]
  verbs: [get]
- apiGroups: [""]
  resources: [nodes]
  verbs: [get, list, watch]
- apiGroups: [""]
  resources: [pods]
  verbs: [list]
{{- end }}

{{- define "gpuyard.controllerRules" }}
- apiGroups: [gpuyard.dev]
  resources: [clusterpolicies]
  verbs: [list, watch, patch]
- apiGroups: [gpuyard.dev]
  resources: [clusterpolicies/status]
  verbs: [patch]
- apiGroups: [resource.k8s.io]
  resources: [resourceslices]
  verbs: [list, watch, delete]
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims]
  verbs: [list]
- apiGroups: [""]
  resources: [namespaces]
  resourceNames: [{{ .Release.Namespace | quote }}]
  verbs: [get, patch]
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [{{ base .Values.kueue.configMap | quote }}]
  verbs: [list, watch]
# kopf watches a kind in every namespace or in none.
{{- range $group, $resources := dict "" "namespaces, nodes, pods, services" "apps" "daemonsets" "apiextensions.k8s.io" "customresourcedefinitions" "monitoring.coreos.com" "servicemonitors" }}
- apiGroups: [{{ quote $group }}]
  resources: [{{ $resources }}]
  verbs: [list, watch]
{{- end }}
{{- range $group, $resources := dict "resource.k8s.io" "deviceclasses" "nfd.k8s-sigs.io" "nodefeaturerules" "kueue.x-k8s.io" "resourceflavors, clusterqueues, localqueues" }}
- apiGroups: [{{ $group }}]
  resources: [{{ $resources }}]
  verbs: [get, list, watch, create, update, patch, delete]
{{- end }}
{{- end }}

{{- define "gpuyard.controllerRulesAtHome" }}
{{- range $group, $resources := dict "" "services" "apps" "daemonsets" "monitoring.coreos.com" "servicemonitors" }}
- apiGroups: [{{ quote $group }}]
  resources: [{{ $resources }}]
  verbs: [get, create, update, patch, delete]
{{- end }}
- apiGroups: [""]
  resources: [pods]
  verbs: [get]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [get, create, update]
{{- end }}

{{- define "gpuyard.eventRules" }}
- apiGroups: [""]
  resources: [events]
  verbs: [create]
{{- end }}

{{- define "gpuyard.sccRules" }}
- apiGroups: [security.openshift.io]
  resources: [securitycontextconstraints]
  resourceNames: [{{ quote .Values.openshift.scc }}]
  verbs: [use]
{{- end }}

{{- $home := .Release.Namespace }}
{{ include "gpuyard.account" (dict "name" "gpuyard-agent" "namespace" $home "rules" (include "gpuyard.agentRules" .)) }}
---
{{ include "gpuyard.account" (dict "name" "gpuyard-controller" "namespace" $home "rules" (include "gpuyard.controllerRules" .)) }}
---
{{ include "gpuyard.role" (dict "name" "gpuyard-controller" "in" $home "namespace" $home "accounts" (list "gpuyard-controller") "rules" (include "gpuyard.controllerRulesAtHome" .)) }}
---
# Events about a Node or a policy live in the default namespace.
{{ include "gpuyard.role" (dict "name" "gpuyard-events" "in" "default" "namespace" $home "accounts" (list "gpuyard-agent" "gpuyard-controller") "rules" (include "gpuyard.eventRules" .)) }}
{{- if .Values.openshift.enabled }}
---
{{ include "gpuyard.role" (dict "name" "gpuyard-agent-scc" "in" $home "namespace" $home "accounts" (list "gpuyard-agent") "rules" (include "gpuyard.sccRules" .)) }}
{{- end }}
