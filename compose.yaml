# The service as separate processes: `docker compose up --scale web=2 --scale worker=2`. See docs/deployment.md.
x-inference: &inference
  build: .
  image: inference-site
  pull_policy: build
  init: true
  environment:
    DATABASE_URL: postgres://inference:${POSTGRES_PASSWORD:?set it in .env}@postgres/inference
    REDIS_URL: redis://redis:6379/0
    INFERENCE_SECRET_KEY: ${INFERENCE_SECRET_KEY:?set it in .env}
    INFERENCE_STORAGE_DIR: /storage
    HF_HOME: /models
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
    entrypoint: ["inference-site", "setup"]
    command: ["--model", "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"]
    healthcheck: { disable: true }
    depends_on:
      postgres: { condition: service_healthy }

  web:
    <<: [*inference, *lasting]
    entrypoint: ["inference-site", "web", "--host", "0.0.0.0"]

  worker:
    <<: [*inference, *lasting]
    entrypoint: ["inference-site", "worker"]
    healthcheck: { disable: true }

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
  proxy:
    content: |
      :8000 {
        reverse_proxy {
          dynamic a web 8000 {
            refresh 2s
          }
          lb_policy least_conn
          lb_try_duration 10s
        }
      }

volumes:
  database:
  storage:
  models:
