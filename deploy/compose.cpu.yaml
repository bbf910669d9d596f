# docker compose -f compose.yaml -f deploy/compose.cpu.yaml up
services:
  executor:
    deploy: !reset null
    ulimits: !reset null
    environment:
      LORADOCK_DEVICE: cpu
