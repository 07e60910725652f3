# Any Debian-like base with python3 (3.11 or later) and its venv module will do. It needs no CUDA:
# torch's wheels bring the libraries, and the host's container toolkit brings the driver.
ARG BASE=python:3.12.11-slim-bookworm
# cuda runs on a GPU or without one. cpu is several gigabytes smaller.
ARG VARIANT=cuda

# Empty, unless `--build-context wheels=DIR` offers wheels to take in place of downloads.
FROM scratch AS wheels
WORKDIR /none

FROM ${BASE} AS build
ARG VARIANT
# This is the CUDA version of torch's build, such as 12.6. Empty takes PyPI's, which is for 13.0.
ARG CUDA=
ARG TORCH=torch==2.13.0
ENV PATH=/opt/gnnserve/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python3 -m venv /opt/gnnserve
COPY deploy/image/install-torch /
RUN --mount=type=bind,from=wheels,target=/wheels /install-torch /wheels
COPY pyproject.toml README.md /source/
COPY client /source/client
COPY server /source/server
RUN --mount=type=bind,from=wheels,target=/wheels pip install --find-links /wheels '/source[otel,postgres]'
# The kernels are compiled for any processor of this architecture, and not for the builder's own.
RUN NUMBA_CPU_NAME=generic NUMBA_CACHE_DIR=/opt/gnnserve/kernels python -c \
    'import gnnserve.frontend.server, gnnserve.graph.kernels as k; k.compile_kernels()' \
    && chmod -R a+rX /opt/gnnserve/kernels
COPY deploy/image/gnnserve /opt/gnnserve/bin/gnnserve

FROM ${BASE}
ARG VARIANT
# On a GPU, torch may run an operation through Triton, which needs a C compiler.
RUN if [ "$VARIANT" = cuda ]; then \
        apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev \
        && rm -r /var/lib/apt/lists; \
    fi
# A new volume takes the owner of the folder that it covers.
RUN useradd --uid 10001 --no-create-home --home-dir /tmp --shell /usr/sbin/nologin gnnserve \
    && install -d -o gnnserve -g gnnserve /state
COPY --from=build /opt/gnnserve /opt/gnnserve
# It writes only to /tmp and to its --state-dir, so the root file system can be read-only.
ENV PATH=/opt/gnnserve/bin:$PATH PYTHONUNBUFFERED=1 GNNSERVE_HOST=0.0.0.0
ENV NUMBA_CPU_NAME=generic NUMBA_CACHE_DIR=/tmp/kernels
# GKE mounts the driver here, and does not tell the dynamic linker.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001
EXPOSE 50051 9551 8080
HEALTHCHECK --interval=10s --timeout=10s --start-period=15m CMD ["gnnserve", "health"]
ENTRYPOINT ["gnnserve"]
CMD ["demo"]
