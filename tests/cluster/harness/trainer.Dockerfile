# PyTorch and Transformers, copied from the environment that runs the tests.
ARG BASE=python:3.11-slim
FROM $BASE
COPY packages /opt/packages
ENV PYTHONPATH=/opt/packages PYTHONUNBUFFERED=1 OMP_NUM_THREADS=1 HF_HUB_OFFLINE=1 USER=trainer
COPY train.py /app/train.py
# One short run compiles just the modules that a trainer imports, and proves that they load.
RUN printf '#!/bin/sh\nexec python -m torch.distributed.run "$@"\n' >/usr/local/bin/torchrun \
    && chmod +x /usr/local/bin/torchrun \
    && python /app/train.py --steps 1 --output /tmp/run --samples /tmp/run \
    && torchrun --help >/dev/null \
    && rm -rf /tmp/*
