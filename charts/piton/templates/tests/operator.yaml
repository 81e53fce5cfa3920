apiVersion: v1
kind: Pod
metadata:
  name: {{ include "piton.name" . }}-test
  namespace: {{ .Release.Namespace | quote }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  securityContext:
    {{- toYaml .Values.podSecurityContext | nindent 4 }}
  {{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" }}
  {{- with get $.Values $key }}
  {{- dict $key . | toYaml | nindent 2 }}
  {{- end }}
  {{- end }}
  containers:
    - name: test
      image: {{ include "piton.image" . | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      securityContext:
        {{- include "piton.containerSecurity" . | nindent 8 }}
      resources:
        {{- toYaml .Values.resources | nindent 8 }}
      command:
        - python
        - -c
        - |
          import socket, time, urllib.request

          host = "{{ include "piton.name" . }}.{{ .Release.Namespace }}.svc"
          lines = urllib.request.urlopen(f"http://{host}:8080/metrics", timeout=30).read().decode()
          name = "piton_operator_last_resync_timestamp_seconds "
          listed = next(float(l.split()[1]) for l in lines.splitlines() if l.startswith(name))
          assert time.time() - listed < 600, "the operator cannot list TrainingJobs"
          {{- if .Values.webhook.enabled }}
          socket.create_connection((host, 443), timeout=30).close()
          {{- end }}
