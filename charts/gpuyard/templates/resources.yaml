{{- range $name, $content := .Values.configMaps }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ quote $name }}
  namespace: {{ quote $.Release.Namespace }}
{{- range $section, $files := $content }}
{{ $section }}: {{ toJson $files }}
{{- end }}
{{- end }}
{{- range $name, $spec := .Values.drivers }}
{{- /* As with the policy, an upgrade must not undo a patch, which may have changed the driver's version. */}}
{{- $plan := dict "spec" (deepCopy $spec) "kept" list "changed" list }}
{{- if and $.Release.IsUpgrade ($.Capabilities.APIVersions.Has "gpuyard.dev/v1alpha1/GPUDriver") }}
{{- with lookup "gpuyard.dev/v1alpha1" "GPUDriver" "" $name }}
{{- $last := dig "metadata" "annotations" "gpuyard.dev/chart-values" "{}" . | fromJson }}
{{- include "gpuyard.keepPatches" (dict "plan" $plan "path" list "wanted" $plan.spec "live" .spec "recorded" true "last" $last.spec) }}
{{- end }}
{{- end }}
---
apiVersion: gpuyard.dev/v1alpha1
kind: GPUDriver
metadata:
  name: {{ quote $name }}
  annotations:
    gpuyard.dev/chart-values: {{ dict "version" 1 "spec" $spec | toJson | toJson }}
    # Deleting a GPUDriver unloads its nodes' drivers, which an upgrade with other values must not do.
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false
spec:
  {{- toYaml $plan.spec | nindent 2 }}
{{- end }}
