{{- $labels := list }}
{{- if .Values.namespaceLabels.adminAccess }}
{{- $labels = append $labels "resource.kubernetes.io/admin-access=true" }}
{{- end }}
{{- if .Values.namespaceLabels.podSecurity }}
{{- $labels = append $labels "pod-security.kubernetes.io/enforce=privileged" }}
{{- end }}
{{- /* The default namespace is never labelled, because anybody may be using it. */}}
{{- if eq .Release.Namespace "default" }}
{{- $labels = list }}
{{- end }}
{{- $secrets := list }}
{{- range .Values.imagePullSecrets }}
{{- $secrets = append $secrets .name }}
{{- end }}
{{- $access := .Values.driverAccess }}
{{- if and $access.gpuDraEnabled $access.nriPlugin.enabled }}
{{- fail "driverAccess: nriPlugin.enabled cannot be combined with gpuDraEnabled; choose one" }}
{{- end }}
{{- $injects := or $access.runtimeClassName $access.gpuDraEnabled $access.nriPlugin.enabled $access.additionalVolumeMounts }}
{{- if and $injects .Values.policy.create (ne .Values.policy.spec.resourceRegistration "none") }}
{{- fail "driverAccess is only for running beside NVIDIA's own stack; set policy.spec.resourceRegistration=none, or unset the driverAccess values" }}
{{- end }}
{{- $postgres := .Values.history.postgres.secret }}
{{- $volume := and (not $postgres) .Values.history.persistence.enabled }}
{{- /* With --reuse-values, an upgrade from 0.1.0 has no such value. */}}
{{- $backup := and (not $postgres) (dig "backup" "enabled" true .Values.history) }}
{{- if and (gt (int .Values.controller.replicas) 1) (not $postgres) }}
{{- fail "controller.replicas: each replica would keep part of the history in its own SQLite file; set history.postgres.secret, or run one replica" }}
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
{{- with .Values.agent.devicePluginDir }}
{{- $_ := set $flags "device-plugin-dir" . }}
{{- end }}
{{- with .Values.agent.driverRoot }}
{{- $_ := set $flags "driver-root" . }}
{{- end }}
{{- if $injects }}
{{- $_ := set $flags "driver-access" (toJson $access) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpuyard-controller
  namespace: {{ quote .Release.Namespace }}
  labels: {app.kubernetes.io/name: gpuyard-controller}
spec:
  replicas: {{ .Values.controller.replicas }}
  {{- if $volume }}
  # The volume may attach to only one node. The strategy Recreate would suit, but an upgrade cannot switch to it.
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  {{- end }}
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
            {{- if .Values.agent.podsFromKubelet }}
            - --pods-from-kubelet
            {{- end }}
            {{- if not $postgres }}
            - --history-dir=/history
            {{- if not $volume }}
            - --history-ephemeral
            {{- end }}
            {{- if and $backup $volume }}
            - --history-backup=restore
            {{- else if $backup }}
            - --history-backup=on
            - {{ printf "--history-backup-size=%s" .Values.history.persistence.size | toJson }}
            {{- with .Values.history.persistence.storageClass }}
            - {{ printf "--history-backup-class=%s" . | toJson }}
            {{- end }}
            {{- end }}
            {{- end }}
          env:
            {{- with $postgres }}
            - name: GPUYARD_HISTORY_DATABASE
              valueFrom: {secretKeyRef: {name: {{ quote . }}, key: {{ quote $.Values.history.postgres.key }}}}
            {{- end }}
            - {name: GPUYARD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: GPUYARD_POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          ports: [{name: probes, containerPort: 8081}]
          startupProbe: {httpGet: {path: /healthz, port: probes}, periodSeconds: 1, failureThreshold: 120}
          livenessProbe: {httpGet: {path: /healthz, port: probes}, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /readyz, port: probes}, periodSeconds: 2, timeoutSeconds: 5}
          {{- if not $postgres }}
          volumeMounts: [{name: history, mountPath: /history}]
      volumes:
        - name: history
          {{- if $volume }}
          persistentVolumeClaim: {claimName: {{ .Values.history.persistence.existingClaim | default "gpuyard-history" | quote }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
          {{- end }}
{{- with .Values.history.persistence }}
{{- if and $volume (not .existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: gpuyard-history
  namespace: {{ quote $.Release.Namespace }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: {{ quote .size }}}}
  {{- with .storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}
---
# The controller could create its Lease itself, but an uninstall would then leave it behind.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: gpuyard-controller
  namespace: {{ quote .Release.Namespace }}
