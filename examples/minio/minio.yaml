# A throwaway MinIO with one bucket, `training`. For development only: the password is public,
# and the data goes with the pod.
apiVersion: v1
kind: Secret
metadata:
  name: s3
stringData:
  AWS_ACCESS_KEY_ID: piton
  AWS_SECRET_ACCESS_KEY: piton-development
---
apiVersion: v1
kind: Service
metadata:
  name: minio
spec:
  selector: {app: minio}
  ports: [{port: 9000}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: minio
spec:
  selector:
    matchLabels: {app: minio}
  template:
    metadata:
      labels: {app: minio}
    spec:
      enableServiceLinks: false
      containers:
        - name: minio
          image: localhost/piton-minio:dev
          command: [sh, -c, mkdir -p /data/buckets/training && exec minio server /data/buckets]
          env:
            - name: MINIO_ROOT_USER
              valueFrom: {secretKeyRef: {name: s3, key: AWS_ACCESS_KEY_ID}}
            - name: MINIO_ROOT_PASSWORD
              valueFrom: {secretKeyRef: {name: s3, key: AWS_SECRET_ACCESS_KEY}}
          resources:
            requests: {cpu: 200m}
          startupProbe:
            httpGet: {path: /minio/health/cluster, port: 9000}
            periodSeconds: 1
            failureThreshold: 120
          volumeMounts: [{name: data, mountPath: /data}]
      volumes: [{name: data, emptyDir: {}}]
