{{- /* `helm upgrade --reuse-values` from 0.1.0 has none of the values that were added later. */ -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "piton.metadata" . | nindent 2 }}
spec:
  replicas: {{ dig "replicas" 2 .Values.AsMap }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "piton.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "piton.labels" . | nindent 8 }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "piton.name" . }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "piton.selector" . | nindent 14 }}
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- range $key := list "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: operator
          image: {{ include "piton.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [python, -m, piton_operator]
          args:
            - --lease={{ .Release.Namespace }}/{{ include "piton.name" . }}
            - --log-format={{ .Values.logFormat }}
            - --sidecar-pull-policy={{ .Values.image.pullPolicy }}
            - {{ printf "--sidecar-resources=%s" (toJson (.Values.sidecar.resources | default dict)) | squote }}
            {{- with .Values.sidecar.env }}
            - {{ printf "--sidecar-env=%s" (toJson .) | replace "$" "$$" | toJson }}
            {{- end }}
            {{- with .Values.storage }}
            - {{ printf "--storage=%s" (toJson .) | toJson }}
            {{- end }}
            {{- /* With listed namespaces, the operator may not read its own pod to learn the image. */}}
            {{- if or .Values.sidecar.image .Values.namespaces }}
            - --sidecar-image={{ .Values.sidecar.image | default (include "piton.image" .) }}
            {{- end }}
            {{- range .Values.sidecar.imagePullSecrets }}
            - --sidecar-pull-secret={{ .name }}
            {{- end }}
            {{- range .Values.namespaces }}
            - --namespace={{ . }}
            {{- end }}
            {{- if .Values.webhook.enabled }}
            - --webhook-certificates=/certificates
            {{- end }}
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            # kopf asks for the user's name, which an arbitrary UID does not have.
            - name: POD_ID
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          ports:
            - {name: metrics, containerPort: 8080}
            {{- if .Values.webhook.enabled }}
            - {name: webhook, containerPort: 9443}
            {{- end }}
          startupProbe:
            tcpSocket: {port: {{ ternary "webhook" "metrics" .Values.webhook.enabled }}}
            periodSeconds: 1
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          # The webhook keeps answering until the Service has stopped sending requests to this pod.
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            {{- include "piton.containerSecurity" . | nindent 12 }}
          {{- if .Values.webhook.enabled }}
          volumeMounts:
            - {name: certificates, mountPath: /certificates, readOnly: true}
      volumes:
        - name: certificates
          secret:
            secretName: {{ include "piton.certificateSecret" . }}
          {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "piton.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "piton.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: 8080, targetPort: metrics}
    {{- if .Values.webhook.enabled }}
    - {name: webhook, port: 443, targetPort: webhook}
    {{- end }}
{{- if dig "podDisruptionBudget" "enabled" true .Values.AsMap }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "piton.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "piton.selector" . | nindent 6 }}
{{- end }}
