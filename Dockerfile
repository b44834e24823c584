# CPU: docker build -t deeplab .
# GPU: docker build -t deeplab --build-arg DEVICE=gpu .
# CUDA comes from pip, matched to TensorFlow, so one base serves both.
ARG BASE=python:3.14-slim-trixie
FROM ${BASE}
ARG DEVICE=cpu

# Dependencies come before the source, so that a source change reuses their layer.
COPY pyproject.toml constraints.txt /source/
COPY scripts/list_requirements.py /source/scripts/
RUN case "$DEVICE" in cpu) extras="onnx tflite" ;; gpu) extras="onnx tflite gpu" ;; \
        *) echo "DEVICE must be cpu or gpu, not '$DEVICE'." >&2; exit 1 ;; esac \
    && python3 /source/scripts/list_requirements.py $extras > /source/requirements.txt \
    && python3 -m venv /opt/deeplab \
    && /opt/deeplab/bin/pip install --no-cache-dir \
        --constraint /source/constraints.txt --requirement /source/requirements.txt

COPY . /source
# Mode 1777, as for /tmp: any uid can create a run, and only its owner can delete it.
RUN /opt/deeplab/bin/pip install --no-cache-dir --no-deps /source \
    && install -D /source/scripts/container_entrypoint.sh /opt/entrypoint/deeplab \
    && useradd --uid 1000 deeplab \
    && install -d -o deeplab /data \
    && install -d -m 1777 /runs

# The wrapper is first on PATH, so that it also applies to `docker exec CONTAINER deeplab`.
ENV PATH=/opt/entrypoint:/opt/deeplab/bin:$PATH PYTHONUNBUFFERED=1
USER 1000
WORKDIR /
VOLUME ["/data", "/runs"]
ENTRYPOINT ["deeplab"]
CMD ["--help"]
