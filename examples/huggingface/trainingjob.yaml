# train.py, stored in the MinIO of examples/minio. `make cluster-up` builds the image.
apiVersion: piton.dev/v1alpha1
kind: TrainingJob
metadata:
  name: gpt
spec:
  storage:
    url: s3://training/gpt
    endpoint: http://minio:9000
    credentialsSecretRef: {name: s3}
  checkpoints:
    path: /checkpoints
    keep: {last: 3}
  samples:
    path: /samples
  template:
    spec:
      containers:
        - name: trainer
          image: localhost/piton-trainer:dev
          command: [python, /app/train.py, --steps=500, --save-steps=50]
