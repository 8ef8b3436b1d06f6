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
  verbs: [list, patch]
- apiGroups: [gpuyard.dev]
  resources: [physicalgpus]
  verbs: [list, watch, create, patch, delete]
- apiGroups: [gpuyard.dev]
  resources: [physicalgpus/status]
  verbs: [patch]
- apiGroups: [gpuyard.dev]
  resources: [gpuclasses, gpucordons, gpuhealthrecords, gpupartitionlayouts]
  verbs: [list, watch]
# An Event about a pod must be in the pod's namespace.
- apiGroups: [""]
  resources: [events]
  verbs: [create]
# The agent checks who is asking for its journal.
- apiGroups: [authentication.k8s.io]
  resources: [tokenreviews]
  verbs: [create]
- apiGroups: [authorization.k8s.io]
  resources: [subjectaccessreviews]
  verbs: [create]
{{- if .Values.agent.podsFromKubelet }}
- apiGroups: [""]
  resources: [nodes/pods]
  verbs: [get]
{{- end }}
{{- end }}

{{- define "gpuyard.controllerRules" }}
- apiGroups: [gpuyard.dev]
  resources: [clusterpolicies, gpurecoveryplans]
  verbs: [list, watch, patch]
- apiGroups: [gpuyard.dev]
  resources: [gpudrivers, gpufirmwareupdates]
  verbs: [list, watch]
- apiGroups: [gpuyard.dev]
  resources: [gpudrivers/status, gpufirmwareupdates/status, gpurecoveryplans/status]
  verbs: [patch]
- apiGroups: [""]
  resources: [nodes/status]
  verbs: [patch]
- apiGroups: [gpuyard.dev]
  resources: [clusterpolicies/status, physicalgpus/status, gpuclasses/status, gpucordons/status, gpupartitionlayouts/status]
  verbs: [patch]
- apiGroups: [gpuyard.dev]
  resources: [gpuclasses, gpucordons, gpupartitionlayouts]
  verbs: [list, watch]
# A remediation holds its GPU out of service with a GPUCordon.
- apiGroups: [gpuyard.dev]
  resources: [gpucordons]
  verbs: [create, delete]
- apiGroups: [gpuyard.dev]
  resources: [gpuremediations]
  verbs: [list, watch, create, delete]
- apiGroups: [gpuyard.dev]
  resources: [gpuremediations/status]
  verbs: [patch]
- apiGroups: [gpuyard.dev]
  resources: [gpuhealthrecords]
  verbs: [list, watch, create, update, delete]
# The controller finds the top owner of a workload that a GPU's fault may be blamed on.
- apiGroups: [batch]
  resources: [jobs]
  verbs: [get]
- apiGroups: [apps]
  resources: [statefulsets]
  verbs: [get]
# An Event about a pod must be in the pod's namespace.
- apiGroups: [""]
  resources: [events]
  verbs: [create]
- apiGroups: [""]
  resources: [pods/eviction]
  verbs: [create]
- apiGroups: [gpuyard.dev]
  resources: [physicalgpus]
  verbs: [list, watch, patch, deletecollection]
- apiGroups: [gpuyard.dev]
  resources: [physicalgpus/journal]
  verbs: [get]
- apiGroups: [""]
  resources: [nodes]
  verbs: [get, patch]
- apiGroups: [resource.k8s.io]
  resources: [resourceslices]
  verbs: [list, watch, delete]
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims, resourceclaimtemplates, devicetaintrules]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [namespaces]
  resourceNames: [{{ .Release.Namespace | quote }}]
  verbs: [get, patch]
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [{{ base .Values.kueue.configMap | quote }}]
  verbs: [list, watch]
# The controller checks whether the history's backup can have a volume.
- apiGroups: [storage.k8s.io]
  resources: [storageclasses]
  verbs: [list]
# Release 0.1.0 watches all of these in every namespace, and its controller still runs during an upgrade.
# The present controller needs the DaemonSets and pods too, to find a vendor's operator and its plugins.
{{- range $group, $resources := dict "" "namespaces, nodes, pods, services" "apps" "daemonsets" "apiextensions.k8s.io" "customresourcedefinitions" "monitoring.coreos.com" "servicemonitors, prometheusrules" "kmm.sigs.x-k8s.io" "modules" }}
- apiGroups: [{{ quote $group }}]
  resources: [{{ $resources }}]
  verbs: [list, watch]
{{- end }}
# No RuntimeClass is created while NVIDIA's GPU Operator has a policy, because it could not create its own.
- apiGroups: [nvidia.com]
  resources: [clusterpolicies]
  verbs: [list, watch]
{{- range $group, $resources := dict "resource.k8s.io" "deviceclasses" "node.k8s.io" "runtimeclasses" "nfd.k8s-sigs.io" "nodefeaturerules" "kueue.x-k8s.io" "resourceflavors, clusterqueues, localqueues" }}
- apiGroups: [{{ $group }}]
  resources: [{{ $resources }}]
  verbs: [get, list, watch, create, update, patch, delete]
{{- end }}
{{- end }}

{{- define "gpuyard.controllerRulesAtHome" }}
{{- range $group, $resources := dict "" "services, configmaps" "apps" "daemonsets" "resource.k8s.io" "resourceclaimtemplates" "monitoring.coreos.com" "servicemonitors, prometheusrules" "kmm.sigs.x-k8s.io" "modules" }}
- apiGroups: [{{ quote $group }}]
  resources: [{{ $resources }}]
  verbs: [get, create, update, patch, delete]
{{- end }}
- apiGroups: [""]
  resources: [pods, secrets]
  verbs: [get]
- apiGroups: [""]
  resources: [configmaps]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [persistentvolumeclaims]
  verbs: [get, create]
# Only a DaemonSet's Events say why its pods are rejected.
- apiGroups: [""]
  resources: [events]
  verbs: [list]
# The controller runs validation pods, and replaces the pods of drivers and of vendors' exporters.
- apiGroups: [""]
  resources: [pods]
  verbs: [create, patch, delete]
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims]
  verbs: [get, create, delete]
# A validation stage in the operator's own image says in its log why it failed.
- apiGroups: [""]
  resources: [pods/log]
  verbs: [get]
- apiGroups: [batch]
  resources: [jobs]
  verbs: [get, list, create, delete]
- apiGroups: [apps]
  resources: [deployments]
  resourceNames: [gpuyard-controller]
  verbs: [get]
# The controller requests tokens that are valid for one agent's journal and for nothing else.
- apiGroups: [""]
  resources: [serviceaccounts/token]
  resourceNames: [gpuyard-controller]
  verbs: [create]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [get, create, update]
{{- end }}

{{- define "gpuyard.tenantRules" }}
{{- range $group, $resources := dict "" "nodes" "resource.k8s.io" "deviceclasses, resourceslices, devicetaintrules" "gpuyard.dev" "gpuclasses, physicalgpus" }}
- apiGroups: [{{ quote $group }}]
  resources: [{{ $resources }}]
  verbs: [get, list]
{{- end }}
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
# The pods that the controller creates run as this account if they need no access to the API server.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpuyard-monitor
  namespace: {{ quote $home }}
---
# This role allows `kubectl gpu explain` and `free`. It shows no pod or claim, so any tenant may have it.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuyard-tenant
rules:
  {{- include "gpuyard.tenantRules" . | trim | nindent 2 }}
---
# This role allows every command that only reads, and `kubectl gpu cordon`, `drain`, `uncordon` and `clear-faults`.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuyard-on-call
rules:
  {{- include "gpuyard.tenantRules" . | trim | nindent 2 }}
  - apiGroups: [gpuyard.dev]
    resources: [gpucordons]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [gpuyard.dev]
    resources: [physicalgpus]
    verbs: [watch, patch]
  - apiGroups: [gpuyard.dev]
    resources: [gpuhealthrecords]
    verbs: [get, list, watch, patch]
  {{- range $group, $resources := dict "" "pods, events" "apps" "deployments, replicasets, statefulsets, daemonsets" "batch" "jobs, cronjobs" "policy" "poddisruptionbudgets" "node.k8s.io" "runtimeclasses" "resource.k8s.io" "resourceclaims, resourceclaimtemplates" "kueue.x-k8s.io" "workloads" "nvidia.com" "clusterpolicies" "gpuyard.dev" "clusterpolicies, gpudrivers, gpupartitionlayouts, gpurecoveryplans, gpuremediations" }}
  - apiGroups: [{{ quote $group }}]
    resources: [{{ $resources }}]
    verbs: [get, list]
  {{- end }}
  # `kubectl gpu migrate plan` predicts a node from these.
  {{- $nvidia := dig "spec" "nvidia" dict .Values.policy }}
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: {{ list (base .Values.kueue.configMap) $nvidia.migConfigMap $nvidia.devicePluginConfigMap | compact | toJson }}
    verbs: [get]
---
# Together with gpuyard-on-call, this role allows `kubectl gpu upgrade`, `recovery`, `remediation`, `migrate` and `smoke`.
# Whoever has it can run any image as root on a GPU node.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuyard-maintainer
rules:
  - apiGroups: [gpuyard.dev]
    resources: [clusterpolicies, gpudrivers, gpurecoveryplans, gpuremediations]
    verbs: [patch]
  - apiGroups: [""]
    resources: [nodes, nodes/status]
    verbs: [patch]
---
# This role allows `kubectl gpu find`, `history`, `usage`, `idle`, `report` and `top`, which show every tenant's pods.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpuyard-history-reader
  namespace: {{ quote $home }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [gpuyard-controller]
    verbs: [get]
  - apiGroups: [""]
    resources: [pods/portforward]
    verbs: [get, create]
{{- if .Values.openshift.enabled }}
---
{{ include "gpuyard.role" (dict "name" "gpuyard-agent-scc" "in" $home "namespace" $home "accounts" (list "gpuyard-agent" "gpuyard-monitor") "rules" (include "gpuyard.sccRules" .)) }}
{{- end }}
