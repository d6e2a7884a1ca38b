# docker compose -f compose.yaml -f docker/compose.gpu.yaml up --build
services:
  torchserve:
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]
