# train.py, stored in the MinIO of examples/minio. workers.yaml has its rollout workers.
apiVersion: piton.dev/v1alpha1
kind: TrainingJob
metadata:
  name: cartpole
spec:
  storage:
    url: s3://training/cartpole
    endpoint: http://minio:9000
    credentialsSecretRef: {name: s3}
  checkpoints:
    path: /checkpoints
    layout:
      rules: {marker: DONE}
    keep: {last: 3}
  template:
    spec:
      containers:
        - name: trainer
          image: localhost/piton-rollouts:dev
          command: [python, /app/train.py, "s3://training/cartpole"]
          # This trainer reads experience from the bucket, so it needs keys of its own.
          env:
            - {name: AWS_ENDPOINT_URL, value: "http://minio:9000"}
          envFrom:
            - secretRef: {name: s3}
