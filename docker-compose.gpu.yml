# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
# The host needs an NVIDIA driver and the NVIDIA Container Toolkit.
services:
  gnnserve:
    image: gnnserve:0.1.0-cuda
    build:
      args:
        VARIANT: cuda
    environment:
      GNNSERVE_DEVICE: cuda # so that a missing GPU is an error, and not a slow server
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
