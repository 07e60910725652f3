# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
# The host needs an NVIDIA driver and the NVIDIA Container Toolkit. For an older driver, set
# IMAGE_CUDA to a version such as 12.6. docs/deploying.md says which driver each version needs.
x-gpu: &gpu
  image: gnnserve:0.2.0-cuda${IMAGE_CUDA:-}
  environment:
    GNNSERVE_DEVICE: ${GNNSERVE_DEVICE:-cuda} # A missing GPU is then an error, not a slow server.
    TRITON_CACHE_DIR: /state/triton # Triton loads libraries from here, which Docker forbids in /tmp.
  deploy:
    resources:
      reservations:
        devices:
          - driver: nvidia
            count: 1
            capabilities: [gpu]

services:
  gnnserve:
    <<: *gpu
    build:
      args:
        VARIANT: cuda
        CUDA: ${IMAGE_CUDA:-}

  gnnserve-2: *gpu
