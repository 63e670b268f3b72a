# From the repository's root:
#   docker build -f docker/Dockerfile --target cuda -t veilmul:cuda .
#   docker build -f docker/Dockerfile --target cpu -t veilmul:cpu .

ARG EXTRAS=server,models
# For the cpu image. PyPI's torch would bring gigabytes of CUDA libraries.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu

FROM python:3.11-slim-bookworm AS source
RUN python -m venv /opt/veilmul
ENV PATH=/opt/veilmul/bin:$PATH \
    PIP_NO_CACHE_DIR=1
WORKDIR /src
COPY . .

FROM source AS cpu-build
ARG EXTRAS
ARG TORCH_INDEX
# Only torch comes from that index, and a build that cannot reach it fails.
RUN pip install --constraint constraints.txt --no-deps \
        ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch \
    && pip install --constraint constraints.txt ".[${EXTRAS}]"

FROM source AS cuda-build
ARG EXTRAS
RUN pip install --constraint constraints.txt ".[${EXTRAS}]"

FROM python:3.11-slim-bookworm AS runtime
RUN useradd --uid 10001 --no-create-home veilmul \
    && install -d /models /etc/veilmul \
    && install -d -m 1777 /scratch
# All that is written goes to /scratch, so the root can be read-only.
ENV PATH=/opt/veilmul/bin:$PATH \
    HOME=/scratch \
    TMPDIR=/scratch \
    NUMBA_CACHE_DIR=/scratch/numba \
    PYTHONDONTWRITEBYTECODE=1 \
    USER=veilmul \
    VEILMUL_CONFIG=/etc/veilmul/server.toml \
    VEILMUL_MODELS=/models \
    VEILMUL_LISTEN=0.0.0.0:7443 \
    VEILMUL_HEALTH_LISTEN=0.0.0.0:7444 \
    VEILMUL_METRICS_LISTEN=0.0.0.0:9464
VOLUME ["/scratch"]
EXPOSE 7443 7444 9464
HEALTHCHECK --interval=15s --timeout=10s --start-period=120s CMD ["veilmul-server", "health"]
ENTRYPOINT ["veilmul-server"]

FROM runtime AS cpu
COPY --from=cpu-build /opt/veilmul /opt/veilmul
ENV VEILMUL_DEVICE=cpu
USER 10001:10001

FROM runtime AS cuda
# Triton compiles the engine's kernel at start-up, with these and the base image's Python headers.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
COPY --from=cuda-build /opt/veilmul /opt/veilmul
# Without a GPU this image refuses to start, rather than serving slowly from the CPU.
ENV VEILMUL_DEVICE=cuda \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    TRITON_CACHE_DIR=/scratch/triton
USER 10001:10001
