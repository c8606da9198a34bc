# From the project's root: docker build -f ops/docker/Dockerfile -t asyncrl .
# With SGLang, add --build-arg EXTRAS='[sglang]', and as BASE an image with the CUDA toolkit, pip and Python 3.11+.
ARG BASE=python:3.11-slim
FROM ${BASE}
ARG EXTRAS=""

# On a GPU, torch.compile and Triton build code while they run. They need compilers, and the headers of the Python that
# runs them. The python images have those headers; a BASE with its distribution's Python gets them from python3-dev.
RUN apt-get update && apt-get install -y --no-install-recommends bubblewrap gcc g++ libc6-dev \
    && { test -f "$(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h" \
        || apt-get install -y --no-install-recommends python3-dev; } \
    && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml README.md constraints.txt /source/
COPY ops/sglang-extra/requirements.txt /source/sglang-constraints.txt
COPY asyncrl /source/asyncrl

# The image gets the tested versions. SGLang demands other versions than constraints.txt has, so it has its own list.
# The variable lets pip install into a distribution's Python.
RUN case "${EXTRAS}" in *sglang*) pins=sglang-constraints.txt ;; *) pins=constraints.txt ;; esac \
    && PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir \
        --constraint "/source/${pins}" "/source${EXTRAS}" \
    && rm -rf /source

RUN useradd --uid 10001 --create-home asyncrl && install -d -o asyncrl /runs /cache
USER 10001
ENV HF_HOME=/cache PYTHONUNBUFFERED=1
WORKDIR /runs
ENTRYPOINT ["asyncrl"]
CMD ["--help"]
