{{/*
Renders, as JSON, the policy that an install or upgrade applies.
An upgrade must not undo a `kubectl patch`, which may have paused all maintenance or changed the fleet's mode.
So a field whose chart value is the same as last time stays as it is in the cluster.

  spec     is what to apply.
  kept     lists the fields in which that spec differs from the values.
  changed  lists the fields that the cluster has and this upgrade changes, each as a list of keys.
*/}}
{{- define "gpuyard.policy" }}
{{- $plan := dict "spec" (deepCopy .Values.policy.spec) "kept" list "changed" list }}
{{- $live := dict }}
{{- if and .Values.policy.create .Release.IsUpgrade (.Capabilities.APIVersions.Has "gpuyard.dev/v1alpha1/ClusterPolicy") }}
{{- $live = lookup "gpuyard.dev/v1alpha1" "ClusterPolicy" "" .Values.policy.name }}
{{- end }}
{{- if $live }}
{{- $last := dig "metadata" "annotations" "gpuyard.dev/chart-values" "{}" $live | fromJson }}
{{- $recorded := and (eq (toJson $last.version) "1") (kindIs "map" $last.spec) }}
{{- $level := dict "plan" $plan "path" list "wanted" $plan.spec "live" $live.spec "recorded" $recorded "last" $last.spec }}
{{- if not $recorded }}
{{- range $live.metadata.managedFields }}
{{- if hasKey (dig "fieldsV1" "f:metadata" "f:annotations" dict .) "f:meta.helm.sh/release-name" }}
{{- $_ := set $level "helmFields" (merge (dig "fieldsV1" "f:spec" dict .) ($level.helmFields | default dict)) }}
{{- end }}
{{- end }}
{{- $crd := .Files.Get "crds/clusterpolicies.yaml" | fromYaml }}
{{- $_ := set $level "schema" (first $crd.spec.versions).schema.openAPIV3Schema.properties.spec }}
{{- end }}
{{- include "gpuyard.keepPatches" $level }}
{{- end }}
{{- toJson $plan }}
{{- end }}

{{/* Edits one level of `wanted` in place, and adds to the lists in `plan`. */}}
{{- define "gpuyard.keepPatches" }}
{{- $last := .last | default dict }}
{{- $helmFields := .helmFields | default dict }}
{{- range $key, $wanted := .wanted }}
{{- $path := append $.path $key }}
{{- $live := index $.live $key }}
{{- $before := index $last $key }}
{{- $schema := dig "properties" $key dict ($.schema | default dict) }}
{{- $field := printf "f:%s" $key }}
{{- if and (kindIs "map" $wanted) (kindIs "map" $live) }}
  {{- $inner := dict "path" $path "wanted" $wanted "live" $live "schema" $schema "helmFields" (index $helmFields $field) }}
  {{- $_ := set $inner "plan" $.plan }}
  {{- $_ = set $inner "recorded" $.recorded }}
  {{- $_ = set $inner "last" (ternary $before dict (kindIs "map" $before)) }}
  {{- include "gpuyard.keepPatches" $inner }}
{{- else if ne (toJson $wanted) (toJson $live) }}
  {{- $keep := eq (toJson $wanted) (toJson $before) }}
  {{- if not $.recorded }}
    {{- /* An older chart recorded no values. A field then counts as patched if Helm does not manage it and it is not the default. */}}
    {{- $keep = and (hasKey $.live $key) (not (hasKey $helmFields $field)) (ne (toJson $live) (toJson $schema.default)) }}
  {{- end }}
  {{- if not $keep }}
    {{- if hasKey $.live $key }}
      {{- $_ := set $.plan "changed" (append $.plan.changed $path) }}
    {{- end }}
  {{- else }}
    {{- if hasKey $.live $key }}
      {{- $_ := set $.wanted $key $live }}
    {{- else }}
      {{- $_ := unset $.wanted $key }}
    {{- end }}
    {{- if include "gpuyard.differences" (list $wanted $live) }}
      {{- $_ := set $.plan "kept" (append $.plan.kept (join "." $path)) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* Renders nothing if the second value equals the first, apart from extra keys such as the API server's defaults. */}}
{{- define "gpuyard.differences" }}
{{- $wanted := index . 0 }}
{{- $live := index . 1 }}
{{- $lists := and (kindIs "slice" $wanted) (kindIs "slice" $live) (eq (len $wanted) (len $live)) }}
{{- if or $lists (and (kindIs "map" $wanted) (kindIs "map" $live)) }}
{{- range $key, $inner := $wanted }}
{{- include "gpuyard.differences" (list $inner (index $live $key)) }}
{{- end }}
{{- else if ne (toJson $wanted) (toJson $live) }}
{{- toJson $wanted }}
{{- end }}
{{- end }}

{{/* Renders the paragraph of NOTES.txt that lists the patched fields which an upgrade kept. */}}
{{- define "gpuyard.keptPatches" }}
{{- with (include "gpuyard.policy" . | fromJson).kept }}

These fields of the policy were changed in the cluster. They keep that value until you change their chart value:
{{ range . }}
  policy.spec.{{ . }}
{{- end }}
{{- end }}
{{- end }}
