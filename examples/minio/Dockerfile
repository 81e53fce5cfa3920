# MinIO for development, since its public images are gone. The context holds the `minio` program:
#   docker build -t localhost/piton-minio:dev -f examples/minio/Dockerfile .tools/minio-server-*/bin
ARG BASE=python:3.11-slim
FROM $BASE
COPY minio /usr/local/bin/minio
ENV HOME=/data MINIO_BROWSER=off MINIO_UPDATE=off
USER 65532:65532
