{{- define "piton.name" -}}
{{- ternary .Release.Name (printf "%s-piton" .Release.Name) (contains "piton" .Release.Name) | trunc 54 | trimSuffix "-" -}}
{{- end }}

{{- define "piton.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "piton.selector" -}}
app.kubernetes.io/name: piton
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "piton.labels" -}}
{{ include "piton.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{- define "piton.metadata" -}}
name: {{ include "piton.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "piton.labels" . | nindent 2 }}
{{- end }}

{{- define "piton.certificateSecret" -}}
{{- if eq .Values.webhook.certificate.source "existingSecret" -}}
{{ required "webhook.certificate.secretName is needed with source existingSecret" .Values.webhook.certificate.secretName }}
{{- else -}}
{{ include "piton.name" . }}-webhook
{{- end -}}
{{- end }}

{{- define "piton.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities:
  drop: [ALL]
{{- end }}

{{- define "piton.rules" -}}
- apiGroups: [piton.dev]
  resources: [trainingjobs]
  verbs: [get, list, watch, delete]
- apiGroups: [piton.dev]
  resources: [trainingjobs/status]
  verbs: [update]
- apiGroups: [batch]
  resources: [jobs]
  verbs: [get, list, watch, create, delete]
# create is for dry runs; patch tells a sidecar that its trainer has exited.
- apiGroups: [""]
  resources: [pods]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [""]
  resources: [services]
  verbs: [get, list, watch, create]
- apiGroups: [""]
  resources: [events]
  verbs: [list, watch, create]
# A failed trainer's last error goes into the status.
- apiGroups: [""]
  resources: [pods/log]
  verbs: [get]
- apiGroups: [""]
  resources: [limitranges, resourcequotas]
  verbs: [list]
# The owners of attached pods tell their ranks.
- apiGroups: [apps]
  resources: [deployments, replicasets, statefulsets]
  verbs: [get]
- apiGroups: [jobset.x-k8s.io]
  resources: [jobsets]
  verbs: [get]
- apiGroups: [leaderworkerset.x-k8s.io]
  resources: [leaderworkersets]
  verbs: [get]
- apiGroups: [batch.volcano.sh]
  resources: [jobs]
  verbs: [get]
{{- end }}

{{- define "piton.binding" -}}
subjects:
  - kind: ServiceAccount
    name: {{ include "piton.name" .root }}
    namespace: {{ .root.Release.Namespace | quote }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ .kind }}
  name: {{ .role }}
{{- end }}
