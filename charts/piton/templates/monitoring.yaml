{{- $monitoring := .Values.monitoring }}
{{- $name := include "piton.name" . }}
{{- $labels := merge (include "piton.labels" . | fromYaml) $monitoring.labels }}
{{- if $monitoring.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "piton.selector" . | nindent 6 }}
  podMetricsEndpoints:
    # honorLabels keeps each job's namespace from being replaced by the operator's.
    - {port: metrics, interval: {{ $monitoring.podMonitor.interval }}, honorLabels: true}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}-sidecars
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  namespaceSelector:
    {{- ternary (dict "any" true) (dict "matchNames" .Values.namespaces) (empty .Values.namespaces) | toYaml | nindent 4 }}
  selector:
    matchExpressions:
      - {key: piton.dev/job, operator: Exists}
  podMetricsEndpoints:
    - port: piton
      interval: {{ $monitoring.podMonitor.interval }}
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_label_piton_dev_job], targetLabel: trainingjob}
{{- end }}
{{- if $monitoring.rules.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  {{- .Files.Get "files/alerts.yaml"
    | replace "PENDING_SECONDS" ($monitoring.rules.pendingSeconds | int | toString)
    | replace "COMMIT_AGE_SECONDS" ($monitoring.rules.commitAgeSeconds | int | toString)
    | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (include "piton.labels" . | fromYaml) $monitoring.dashboard.labels | toYaml | nindent 4 }}
data:
  piton.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
