# From the repository's root:
#   docker build -t localhost/piton-rollouts:dev -f examples/rollouts/Dockerfile .
ARG BASE=python:3.11-slim
FROM $BASE
COPY pyproject.toml README.md LICENSE /source/
COPY library /source/library
COPY sidecar /source/sidecar
COPY operator /source/operator
RUN python3 -m venv /opt/rollouts && /opt/rollouts/bin/pip install --no-cache-dir '/source[data]'
COPY examples/rollouts/*.py /app/
ENV PATH=/opt/rollouts/bin:$PATH
