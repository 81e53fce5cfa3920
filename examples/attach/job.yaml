# An Indexed Job on two nodes. The label is the only change that Piton needs.
apiVersion: piton.dev/v1alpha1
kind: TrainingJob
metadata: {name: gpt}
spec:
  attach: {}
  storage:
    url: s3://training/gpt
    endpoint: http://minio:9000
    credentialsSecretRef: {name: s3}
  checkpoints: {path: /checkpoints}
---
# For torchrun, not for Piton: it gives node 0 the name gpt-0.gpt.
apiVersion: v1
kind: Service
metadata: {name: gpt}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {batch.kubernetes.io/job-name: gpt}
---
apiVersion: batch/v1
kind: Job
metadata: {name: gpt}
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  podReplacementPolicy: Failed
  template:
    metadata:
      labels: {piton.dev/attach: gpt}
    spec:
      restartPolicy: Never
      subdomain: gpt
      containers:
        - name: trainer
          image: my-trainer:latest
          command:
            - sh
            - -c
            - exec torchrun --nnodes=2 --node-rank=$JOB_COMPLETION_INDEX --master-addr=gpt-0.gpt train.py
