{{- /*
GKE admits a pod of a system priority class only into a namespace that has a quota for that class.
A quota with no `hard` meets that rule from the moment it exists: it needs no status, and no fleet outgrows it.
The arguments are name, namespace, classes and, for a hook, annotations.
*/}}
{{- define "gpuyard.priorityQuota" }}
{{- with .classes | compact | uniq }}
---
apiVersion: v1
kind: ResourceQuota
metadata:
  name: {{ $.name }}
  namespace: {{ quote $.namespace }}
  {{- include "gpuyard.annotations" $ }}
spec:
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: {{ toJson . }}}
{{- end }}
{{- end }}

{{- /* The value is absent after `helm upgrade --reuse-values`. The default namespace gets no quota, because anybody may be using it. */}}
{{- if and (ne (toString .Values.priorityQuota) "false") (ne .Release.Namespace "default") }}
{{- $home := .Release.Namespace }}
{{- $controller := .Values.controller.priorityClassName }}
{{- include "gpuyard.priorityQuota" (dict "name" "gpuyard-priority" "namespace" $home "classes" (list .Values.agent.priorityClassName $controller)) }}
{{- /* The upgrade's hook has the controller's class, and runs before the quota above is made or changed. */}}
{{- if include "gpuyard.rendersHooks" . }}
{{- $hook := dict "helm.sh/hook" "pre-upgrade" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
{{- include "gpuyard.priorityQuota" (dict "name" "gpuyard-crds" "namespace" $home "classes" (list $controller) "annotations" $hook) }}
{{- end }}
{{- end }}
