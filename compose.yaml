# The service as separate processes: `MODEL=Qwen/Qwen3-0.6B docker compose up`. See docs/install.md.
# It asks for the host's NVIDIA GPUs. A host with none adds compose.cpu.yaml.
x-inference: &inference
  image: inference-site
  pull_policy: never # setup builds it
  init: true
  env_file: [{ path: .env, required: false }]
  environment:
    DATABASE_URL: ${DATABASE_URL:-postgres://inference:${POSTGRES_PASSWORD}@postgres/inference}
    REDIS_URL: ${REDIS_URL:-redis://redis:6379/0}
    INFERENCE_SECRET_KEY: ${INFERENCE_SECRET_KEY:?set it in .env}
    # Only the proxy is published, so whatever reaches a web process from Docker's networks has come through it.
    FORWARDED_ALLOW_IPS: 10.0.0.0/8,172.16.0.0/12,192.168.0.0/16,fc00::/7${FORWARDED_ALLOW_IPS:+,${FORWARDED_ALLOW_IPS}}
    # These are where the volumes are, whatever .env says.
    INFERENCE_DATA_DIR: /data
    INFERENCE_STORAGE_DIR: /storage
    HF_HOME: /models
    # These may also come from the shell.
    HF_TOKEN:
    INFERENCE_API_KEY:
    INFERENCE_ADMIN_PASSWORD:
    INFERENCE_PUBLIC_URL:
  volumes: ["storage:/storage", "models:/models"]

x-lasting: &lasting
  restart: unless-stopped
  stop_grace_period: 45s # longer than a drain
  depends_on:
    setup: { condition: service_completed_successfully }
    redis: { condition: service_started }

services:
  setup:
    <<: *inference
    build: .
    pull_policy: build
    entrypoint: ["inference-site", "setup"]
    command: ${MODEL:+--model '${MODEL}'} # with no MODEL, the models stay as they are
    healthcheck: { disable: true }
    depends_on:
      postgres: { condition: service_healthy }

  web:
    <<: [*inference, *lasting]
    entrypoint: ["inference-site", "web", "--host", "0.0.0.0"]

  worker:
    <<: [*inference, *lasting]
    entrypoint: ["inference-site", "worker"]
    shm_size: 1gb # for NCCL, between the ranks of a split model
    healthcheck: { disable: true }
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

  proxy:
    image: caddy:2
    configs: [{ source: proxy, target: /etc/caddy/Caddyfile }]
    ports: ["127.0.0.1:8000:8000"]
    restart: unless-stopped

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: inference
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes: ["database:/var/lib/postgresql/data"]
    healthcheck:
      test: ["CMD", "pg_isready", "--host", "127.0.0.1", "--username", "inference"]
      interval: 2s
      retries: 30
    restart: unless-stopped

  redis:
    image: redis:7
    command: ["redis-server", "--save", ""]
    restart: unless-stopped

configs:
  # A caller's X-Forwarded-For is dropped, unless INFERENCE_PUBLIC_URL says that the caller is the host's TLS proxy.
  proxy:
    content: |
      :8000 {
        reverse_proxy {
          dynamic a web 8000 {
            refresh 2s
          }
          lb_policy least_conn
          lb_try_duration 10s
          ${INFERENCE_PUBLIC_URL:+trusted_proxies private_ranges}
        }
      }

volumes:
  database:
  storage:
  models:
