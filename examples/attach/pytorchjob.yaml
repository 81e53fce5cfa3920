# Kubeflow's training operator 1. It sets PET_NNODES and PET_NODE_RANK, which Piton reads.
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
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata: {name: gpt}
spec:
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: OnFailure
      template: &node
        metadata:
          labels: {piton.dev/attach: gpt}
        spec:
          containers:
            - {name: pytorch, image: my-trainer:latest, command: [torchrun, train.py]}
    Worker:
      replicas: 3
      restartPolicy: OnFailure
      template: *node
