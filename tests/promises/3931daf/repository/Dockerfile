# `make docker-smoke` builds this and runs the smoke tier in it. For a CPU image, add BASE=python:3.12.
# A base needs python3 (3.10 or later) with pip. Run the image with --shm-size=16g: the default is too small for NCCL.
ARG BASE=nvcr.io/nvidia/tensorrt-llm/release:1.2.1

# `--build-context wheels=FOLDER` replaces this stage with a folder of local wheels.
FROM scratch AS wheels
WORKDIR /none

FROM ${BASE}
# The dependency group of pyproject.toml for a base that has no TensorRT-LLM, and its build of torch.
ARG GROUP=default-suite
ARG TORCH_BACKEND=cpu
ARG UV_COMPILE_BYTECODE=1
ARG UV_NO_CACHE=1
ENV PATH=/opt/venv/bin:${PATH}
WORKDIR /opt/enginegate

# The libraries, which change only with these two files. Where the base has TensorRT-LLM, its own versions stay.
COPY pyproject.toml ci/constraints.txt ./
RUN --mount=type=bind,from=wheels,target=/wheels \
    --mount=type=secret,id=index --mount=type=secret,id=certificates \
    set -eu; \
    if [ -s /run/secrets/index ]; then PIP_INDEX_URL="$(cat /run/secrets/index)"; export PIP_INDEX_URL UV_DEFAULT_INDEX="$PIP_INDEX_URL"; fi; \
    if [ -s /run/secrets/certificates ]; then export PIP_CERT=/run/secrets/certificates SSL_CERT_FILE=/run/secrets/certificates; fi; \
    python3 -m pip install --no-cache-dir --target=uv --constraint=constraints.txt uv; \
    if python3 -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("tensorrt_llm"))'; then \
        python3 -m pip list --format=freeze > installed.txt; \
        grep -iE '^(tensorrt.*|torch|transformers|nvidia.modelopt|mpi4py|numpy)==' installed.txt > constraints.txt; \
        set -- --group=beside-trtllm; \
    else \
        uv/bin/uv venv --no-project --python=python3 /opt/venv; \
        hash -r; \
        set -- --group="$GROUP"; \
        [ -n "$(find /wheels -name 'torch-*.whl')" ] || set -- "$@" --torch-backend="$TORCH_BACKEND"; \
    fi; \
    uv/bin/uv pip install --python="$(command -v python3)" --break-system-packages --constraint=constraints.txt \
        --find-links=/wheels --requirement=pyproject.toml "$@" nox; \
    useradd --uid=10001 --create-home enginegate; \
    install -d --owner=enginegate /work

# enginegate itself.
ARG ENGINEGATE=--requirement=requirements.txt
COPY . source/
RUN --mount=type=secret,id=index --mount=type=secret,id=certificates \
    set -eu; \
    if [ -s /run/secrets/index ]; then UV_DEFAULT_INDEX="$(cat /run/secrets/index)"; export UV_DEFAULT_INDEX; fi; \
    if [ -s /run/secrets/certificates ]; then export SSL_CERT_FILE=/run/secrets/certificates; fi; \
    uv/bin/uv pip install --python="$(command -v python3)" --break-system-packages --directory=source \
        --constraint=../constraints.txt "$ENGINEGATE"

USER 10001
WORKDIR /work
CMD ["enginegate", "doctor"]
