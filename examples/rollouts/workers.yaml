# Three followers of trainer.yaml's run. Their containers never see the bucket.
apiVersion: piton.dev/v1alpha1
kind: TrainingJob
metadata:
  name: cartpole-workers
spec:
  role: Follower
  nodes: 3
  storage:
    url: s3://training/cartpole
    endpoint: http://minio:9000
    credentialsSecretRef: {name: s3}
  checkpoints:
    path: /policy
    include: [weights.npy, policy.json]
  samples:
    path: /samples
    deleteAfterUpload: true
  template:
    spec:
      containers:
        - name: worker
          image: localhost/piton-rollouts:dev
          command: [python, /app/rollout.py]
