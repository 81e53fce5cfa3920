# A JobSet restarts all nodes together.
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
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata: {name: gpt}
spec:
  failurePolicy: {maxRestarts: 10}
  replicatedJobs:
    - name: node
      replicas: 1
      template:
        spec:
          completions: 4
          parallelism: 4
          backoffLimit: 0
          template:
            metadata:
              labels: {piton.dev/attach: gpt}
            spec:
              restartPolicy: Never
              containers:
                - name: trainer
                  image: my-trainer:latest
                  command: [torchrun, train.py]
                  env:
                    - {name: PET_NNODES, value: "4"}
                    - {name: PET_MASTER_ADDR, value: gpt-node-0-0.gpt}
                    - name: PET_NODE_RANK
                      valueFrom:
                        fieldRef:
                          fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
