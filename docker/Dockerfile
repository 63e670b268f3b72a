# From the repository's root:
#   docker build -f docker/Dockerfile --target cuda -t veilmul:cuda .
#   docker build -f docker/Dockerfile --target cpu -t veilmul:cpu .

FROM python:3.11-slim-bookworm AS build
ARG EXTRAS=server,models
# PyPI's torch brings its own CUDA libraries. An index of CPU builds makes a far smaller image.
ARG TORCH_INDEX=""
WORKDIR /src
COPY . .
RUN python -m venv /opt/veilmul \
    && /opt/veilmul/bin/pip install --no-cache-dir --constraint constraints.txt \
        ${TORCH_INDEX:+--extra-index-url "$TORCH_INDEX"} ".[${EXTRAS}]"

FROM python:3.11-slim-bookworm AS runtime
COPY --from=build /opt/veilmul /opt/veilmul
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
USER 10001:10001
VOLUME ["/scratch"]
EXPOSE 7443 7444 9464
HEALTHCHECK --interval=15s --timeout=10s --start-period=120s CMD ["veilmul-server", "health"]
ENTRYPOINT ["veilmul-server"]

FROM runtime AS cpu
ENV VEILMUL_DEVICE=cpu

FROM runtime AS cuda
# Without a GPU this image refuses to start, rather than serving slowly from the CPU.
ENV VEILMUL_DEVICE=cuda \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
