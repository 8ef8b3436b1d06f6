{{- define "gpuyard.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}{{ with .Values.image.digest }}@{{ . }}{{ end }}
{{- end }}

{{/* The fields that the pods of the controller and of the hooks share. These pods meet the restricted Pod Security level. */}}
{{- define "gpuyard.pod" -}}
# No user ID is set, because the image has one and OpenShift assigns its own.
securityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
  {{- if and .Values.history.persistence.enabled (not .Values.openshift.enabled) }}
  fsGroup: 65532
  {{- end }}
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- range $key := list "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
{{- with get $.Values.controller $key }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- if not .Values.controller.affinity }}
# Prefer nodes without GPUs. Tenants' code runs on GPU nodes, and whoever takes over a node gets its pods' tokens.
affinity:
  nodeAffinity:
    preferredDuringSchedulingIgnoredDuringExecution:
      - weight: 100
        preference:
          matchExpressions:
            {{- range list "gpuyard.dev/gpu.present" "nvidia.com/gpu.present" "intel.feature.node.kubernetes.io/gpu" "cloud.google.com/gke-accelerator" "kubernetes.azure.com/accelerator" }}
            - {key: {{ . }}, operator: DoesNotExist}
            {{- end }}
{{- end }}
{{- end }}

{{- define "gpuyard.container" -}}
image: {{ include "gpuyard.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
resources: {{ toJson .Values.controller.resources }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}
