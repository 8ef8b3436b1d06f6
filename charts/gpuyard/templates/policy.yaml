{{- range $peer := list "nfd" "kueue" }}
{{- if (get $.Values $peer).install }}
{{- fail (printf "%s.install: this chart cannot install that project, because Helm would then need its chart for every installation. Install it separately, with the values that gpuyard provides: helm install %s <its chart> --namespace %s-system --create-namespace --values charts/peers/%s.yaml (see docs/concepts/integrations.md)" $peer $peer $peer $peer) }}
{{- end }}
{{- end }}
{{- if .Values.policy.create }}
apiVersion: gpuyard.dev/v1alpha1
kind: ClusterPolicy
metadata:
  name: {{ quote .Values.policy.name }}
  annotations:
    # The next upgrade uses this to tell a changed chart value from a field that was patched in the cluster.
    gpuyard.dev/chart-values: {{ dict "version" 1 "spec" .Values.policy.spec | toJson | toJson }}
    # Argo CD deletes a later wave first, so the controller is still there to clean up.
    argocd.argoproj.io/sync-wave: "1"
spec:
  {{- toYaml (include "gpuyard.policy" . | fromJson).spec | nindent 2 }}
{{- end }}
