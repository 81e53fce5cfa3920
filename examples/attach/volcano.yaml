# Volcano's pytorch plugin sets RANK and WORLD_SIZE, which Piton reads.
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
apiVersion: batch.volcano.sh/v1alpha1
kind: Job
metadata: {name: gpt}
spec:
  schedulerName: volcano
  minAvailable: 4
  maxRetry: 10
  plugins: {pytorch: [], svc: []}
  policies:
    - {events: [PodFailed, PodEvicted], action: RestartJob}
  tasks:
    - name: master
      replicas: 1
      template: &node
        metadata:
          labels: {piton.dev/attach: gpt}
        spec:
          restartPolicy: Never
          containers:
            - {name: trainer, image: my-trainer:latest, command: [python, train.py]}
    - name: worker
      replicas: 3
      template: *node
