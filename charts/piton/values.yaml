# values.schema.json describes each value.

image:
  repository: piton-operator
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

namespaces: []
logFormat: plain

storage: {}

crd:
  install: true

rbac:
  aggregate: true

sidecar:
  image: ""
  imagePullSecrets: []
  env: []
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 1Gi}

webhook:
  enabled: true
  timeoutSeconds: 10
  certificate:
    source: generated
    secretName: ""
    caBundle: ""
    issuerRef: {}

monitoring:
  labels: {}
  podMonitor:
    enabled: false
    interval: 30s
  rules:
    enabled: false
    pendingSeconds: 900
    commitAgeSeconds: 21600
  dashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}

replicas: 2
podDisruptionBudget:
  enabled: true
resources:
  requests: {cpu: 100m, memory: 128Mi}
  limits: {memory: 512Mi}
podSecurityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
podAnnotations: {}
podLabels: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
