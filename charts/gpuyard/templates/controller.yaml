{{- $labels := list }}
{{- if .Values.namespaceLabels.adminAccess }}
{{- $labels = append $labels "resource.kubernetes.io/admin-access=true" }}
{{- end }}
{{- if .Values.namespaceLabels.podSecurity }}
{{- $labels = append $labels "pod-security.kubernetes.io/enforce=privileged" }}
{{- end }}
{{- /* Anybody may be using that namespace. */}}
{{- if eq .Release.Namespace "default" }}
{{- $labels = list }}
{{- end }}
{{- $secrets := list }}
{{- range .Values.imagePullSecrets }}
{{- $secrets = append $secrets .name }}
{{- end }}
{{- $flags := dict
  "agent-priority-class" (.Values.agent.priorityClassName | default "")
  "agent-resources" (toJson (.Values.agent.resources | default dict))
  "cdi-dir" .Values.agent.cdiDir
  "host-root" .Values.agent.hostRoot
  "kubelet-root" .Values.agent.kubeletRoot
  "kueue-config" .Values.kueue.configMap
  "log-level" .Values.controller.logLevel
  "namespace-labels" (join "," $labels)
  "pull-policy" .Values.image.pullPolicy
  "pull-secrets" (join "," $secrets)
}}
{{- with .Values.agent.driverRoot }}
{{- $_ := set $flags "driver-root" . }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpuyard-controller
  namespace: {{ quote .Release.Namespace }}
  labels: {app.kubernetes.io/name: gpuyard-controller}
spec:
  replicas: {{ .Values.controller.replicas }}
  selector:
    matchLabels: {app.kubernetes.io/name: gpuyard-controller}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gpuyard-controller}
    spec:
      serviceAccountName: gpuyard-controller
      {{- include "gpuyard.pod" . | nindent 6 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: gpuyard-controller}
      containers:
        - name: controller
          {{- include "gpuyard.container" . | nindent 10 }}
          args:
            - controller
            {{- range $flag, $value := $flags }}
            - {{ printf "--%s=%s" $flag $value | replace "$" "$$" | toJson }}
            {{- end }}
          env:
            - {name: GPUYARD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: GPUYARD_POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          ports: [{name: probes, containerPort: 8081}]
          startupProbe: {httpGet: {path: /healthz, port: probes}, periodSeconds: 1, failureThreshold: 120}
          livenessProbe: {httpGet: {path: /healthz, port: probes}, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /readyz, port: probes}, periodSeconds: 2, timeoutSeconds: 5}
---
# The controller would make it, but then no uninstall would remove it.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: gpuyard-controller
  namespace: {{ quote .Release.Namespace }}
