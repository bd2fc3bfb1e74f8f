FROM python:3.12-slim-bookworm

# Triton needs a C compiler at run time; the base image has Python's headers.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev redis-server \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /src
ARG TORCH=cuda
COPY requirements.txt scripts/choose-torch ./
RUN PIP_NO_CACHE_DIR=1 ./choose-torch "$TORCH" python \
    && pip install --no-cache-dir -r requirements.txt
COPY . ./
RUN pip install --no-cache-dir --no-deps . \
    && useradd --uid 1000 --home-dir /data --no-create-home inference \
    && install -d -m 700 -o inference -g inference /data /storage /models

# The volume is also the home folder, so downloaded models and compiled kernels outlive the container.
USER 1000
WORKDIR /data
ENV INFERENCE_DATA_DIR=/data HOME=/data
VOLUME /data
EXPOSE 8000
HEALTHCHECK --start-period=30s \
    CMD ["python", "-c", "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8000/health', timeout=5)"]
ENTRYPOINT ["inference-site", "serve", "--host", "0.0.0.0"]
