# For a host with no NVIDIA GPU, where Docker refuses a container that asks for one. See docs/install.md.
services:
  setup:
    build:
      args: { TORCH: cpu }

  worker:
    deploy: !reset null
