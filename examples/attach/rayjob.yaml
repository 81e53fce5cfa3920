# For a driver that saves on the head node, as RLlib's does. Only the head is labelled.
# Ray's container outlives the entrypoint, so the RayJob's success does not mean stored:
# end train.py with piton.wait_until_stored().
apiVersion: piton.dev/v1alpha1
kind: TrainingJob
metadata: {name: ppo}
spec:
  attach: {}
  storage:
    url: s3://training/ppo
    endpoint: http://minio:9000
    credentialsSecretRef: {name: s3}
  container: ray-head
  checkpoints: {path: /checkpoints}
---
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: ppo}
spec:
  entrypoint: python train.py
  backoffLimit: 10
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    headGroupSpec:
      rayStartParams: {}
      template:
        metadata:
          labels: {piton.dev/attach: ppo}
        spec:
          containers:
            - {name: ray-head, image: my-trainer:latest}
    workerGroupSpecs:
      - groupName: rollouts
        replicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - {name: ray-worker, image: my-trainer:latest}
