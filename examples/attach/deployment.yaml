# Servers that always have the run's newest weights at /model/current.
apiVersion: piton.dev/v1alpha1
kind: TrainingJob
metadata: {name: gpt-server}
spec:
  attach: {}
  storage:
    url: s3://training/gpt
    endpoint: http://minio:9000
    credentialsSecretRef: {name: s3}
  role: Follower
  checkpoints:
    path: /model
    include: ["*.safetensors", "*.json"]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: gpt-server}
spec:
  replicas: 2
  selector:
    matchLabels: {app: gpt-server}
  template:
    metadata:
      labels: {app: gpt-server, piton.dev/attach: gpt-server}
    spec:
      containers:
        - name: server
          image: my-server:latest
          args: [--model, /model/current]
