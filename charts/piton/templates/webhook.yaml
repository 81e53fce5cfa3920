{{- if .Values.webhook.enabled }}
{{- $name := include "piton.name" . }}
{{- $host := printf "%s.%s.svc" $name .Release.Namespace }}
{{- $secret := include "piton.certificateSecret" . }}
{{- $certificate := .Values.webhook.certificate }}
{{- $caBundle := "" }}
{{- if eq $certificate.source "generated" }}
{{- $data := (lookup "v1" "Secret" .Release.Namespace $secret).data }}
{{- if not $data }}
{{- $ca := genCA "piton" 3650 }}
{{- $signed := genSignedCert $host nil (list $host) 3650 $ca }}
{{- $data = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $signed.Cert) "tls.key" (b64enc $signed.Key) }}
{{- end }}
{{- $caBundle = get $data "ca.crt" }}
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ $secret }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "piton.labels" . | nindent 4 }}
data:
  {{- toYaml $data | nindent 2 }}
{{- else if eq $certificate.source "certManager" }}
{{- if not $certificate.issuerRef }}
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "piton.metadata" . | nindent 2 }}
spec:
  selfSigned: {}
---
{{- end }}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "piton.metadata" . | nindent 2 }}
spec:
  secretName: {{ $secret }}
  dnsNames: [{{ $host }}]
  issuerRef:
    {{- $certificate.issuerRef | default (dict "kind" "Issuer" "name" $name) | toYaml | nindent 4 }}
{{- else }}
{{- $caBundle = required "webhook.certificate.caBundle is needed with source existingSecret" $certificate.caBundle | b64enc }}
{{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: {{ $name }}
  labels:
    {{- include "piton.labels" . | nindent 4 }}
  annotations:
    # After an uninstall, a labelled pod is refused. Without this it would train from step 0.
    helm.sh/resource-policy: keep
  {{- if eq $certificate.source "certManager" }}
    cert-manager.io/inject-ca-from: {{ .Release.Namespace }}/{{ $name }}
  {{- end }}
webhooks:
  - name: attach.piton.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    # A labelled pod never starts without its sidecar, and no other pod depends on the operator.
    failurePolicy: Fail
    objectSelector:
      matchExpressions:
        - {key: piton.dev/attach, operator: Exists}
    {{- with .Values.namespaces }}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson . }}}
    {{- end }}
    timeoutSeconds: {{ .Values.webhook.timeoutSeconds }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
    clientConfig:
      service: {name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}, path: /attach}
      {{- with $caBundle }}
      caBundle: {{ . }}
      {{- end }}
{{- end }}
