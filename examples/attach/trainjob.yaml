# Kubeflow Trainer 2. Its torch plugin sets PET_NNODES and PET_NODE_RANK, which Piton reads.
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
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: torch-piton
  labels: {trainer.kubeflow.org/framework: torch}
spec:
  mlPolicy:
    torch: {}
  template:
    spec:
      failurePolicy: {maxRestarts: 10}
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels: {trainer.kubeflow.org/trainjob-ancestor-step: trainer}
            spec:
              backoffLimit: 0
              template:
                metadata:
                  labels: {piton.dev/attach: gpt}
                spec:
                  restartPolicy: Never
                  containers:
                    - {name: node, image: my-trainer:latest}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata: {name: gpt}
spec:
  runtimeRef: {kind: TrainingRuntime, name: torch-piton}
  trainer:
    numNodes: 4
    command: [torchrun, train.py]
