{{- /*
A plain `helm template` prints no hook, because `kubectl apply` would run it at once. That command is recognized
by knowing the API's groups but not their kinds. Helm and Flux ask the cluster for the kinds, and Argo CD passes
them as --api-versions.
*/}}
{{- define "gpuyard.rendersHooks" }}
{{- if .Capabilities.APIVersions.Has "batch/v1/Job" }}true{{ end }}
{{- end }}

{{- define "gpuyard.upgradeRules" }}
- apiGroups: [apiextensions.k8s.io]
  resources: [customresourcedefinitions]
  resourceNames:
  {{- range $path, $_ := .Files.Glob "crds/*.yaml" }}
    - {{ base $path | trimSuffix ".yaml" }}.gpuyard.dev
  {{- end }}
  verbs: [create, patch]
- apiGroups: [gpuyard.dev]
  resources: [clusterpolicies]
  resourceNames: [{{ quote .Values.policy.name }}]
  verbs: [get, patch]
{{- end }}

{{- define "gpuyard.upgradeRulesAtHome" }}
- apiGroups: [apps]
  resources: [deployments]
  resourceNames: [gpuyard-controller]
  verbs: [get, patch]
{{- end }}

{{- define "gpuyard.teardownRules" }}
- apiGroups: [gpuyard.dev]
  resources: [clusterpolicies]
  verbs: [list, delete]
- apiGroups: [gpuyard.dev]
  resources: [gpudrivers]
  verbs: [list]
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims, resourceslices]
  verbs: [list]
# A claim that is reserved for a PodGroup does not name its pods.
- apiGroups: [""]
  resources: [pods]
  verbs: [list]
# The field managers of these two objects show which tool created the Job, and which the release.
- apiGroups: [batch]
  resources: [jobs]
  resourceNames: [gpuyard-teardown]
  verbs: [get]
- apiGroups: [apps]
  resources: [deployments]
  resourceNames: [gpuyard-controller]
  verbs: [get]
{{- end }}

{{- if include "gpuyard.rendersHooks" . }}
{{- $home := .Release.Namespace }}
{{- $upgrade := list "pre-upgrade" (print "--namespace=" $home) }}
{{- if .Values.policy.create }}
{{- $changed := (include "gpuyard.policy" . | fromJson).changed }}
{{- $upgrade = concat $upgrade (list (print "--policy=" .Values.policy.name) (print "--changed-fields=" (toJson $changed))) }}
{{- end }}
{{- $teardown := list "teardown" (printf "--job=%s/gpuyard-teardown" $home) }}
{{- /* The first hook exists because Helm never upgrades what is in crds/, and fails on patched fields.
The second deletes the policy, because Helm would otherwise remove the controller before the policy is torn down. */}}
{{- range list
  (dict "when" "pre-upgrade" "name" "gpuyard-crds" "args" $upgrade "rules" "gpuyard.upgradeRules" "rulesAtHome" "gpuyard.upgradeRulesAtHome")
  (dict "when" "pre-delete" "name" "gpuyard-teardown" "args" $teardown "rules" "gpuyard.teardownRules")
}}
{{- $hook := dict "helm.sh/hook" .when "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
---
{{ include "gpuyard.account" (dict "name" .name "namespace" $home "rules" (include .rules $) "annotations" $hook) }}
{{- if .rulesAtHome }}
---
{{ include "gpuyard.role" (dict "name" .name "in" $home "namespace" $home "accounts" (list .name) "rules" (include .rulesAtHome $) "annotations" $hook) }}
{{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .name }}
  namespace: {{ quote $home }}
  annotations:
    {{- toYaml $hook | nindent 4 }}
    helm.sh/hook-weight: "1"
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  template:
    spec:
      serviceAccountName: {{ .name }}
      restartPolicy: Never
      {{- include "gpuyard.pod" $ | nindent 6 }}
      containers:
        - name: hook
          {{- include "gpuyard.container" $ | nindent 10 }}
          args: {{ toJson .args }}
{{- end }}
{{- end }}
