# From the repository's root: docker build -f deploy/Dockerfile --target store|executor|gateway .
FROM python:3.12.11-slim-bookworm AS python
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore

FROM python AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source && cp /source/constraints.txt /wheel

FROM python AS base
# New volumes take their owner from these folders.
RUN useradd --uid 10001 --create-home loradock && install -d -o loradock -g loradock /data /cache
ENV HF_HOME=/cache/huggingface TRITON_CACHE_DIR=/cache/triton NUMBA_CACHE_DIR=/cache/numba
COPY --chmod=755 deploy/healthcheck.py /usr/local/bin/
WORKDIR /data
ENTRYPOINT ["loradock"]

FROM base AS store
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install "$(echo /wheel/*.whl)[store]"
USER 10001
CMD ["store"]

FROM base AS gateway
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install "$(echo /wheel/*.whl)[gateway]"
USER 10001
CMD ["gateway"]

FROM base AS executor
# Triton compiles its launchers at run time. torch's wheels bring the CUDA libraries, and the host brings the driver.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -r /var/lib/apt/lists/*
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --constraint /wheel/constraints.txt "$(echo /wheel/*.whl)[executor,gateway,images]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001
CMD ["executor"]
