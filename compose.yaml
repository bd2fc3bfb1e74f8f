services:
  inference:
    build: .
    command: ["--model", "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"]
    environment:
      - HF_TOKEN
      - INFERENCE_API_KEY
      - INFERENCE_ADMIN_PASSWORD
      - INFERENCE_PUBLIC_URL
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["data:/data"]
    init: true
    restart: unless-stopped

volumes:
  data:
