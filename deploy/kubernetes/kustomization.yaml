apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: loradock
resources: [namespace.yaml, redis.yaml, store.yaml, executor.yaml, proxy.yaml, gateway.yaml, ../haproxy]

# Build these from deploy/Dockerfile, push them, and give each its newName.
images:
  - {name: loradock-store, newTag: 0.1.0}
  - {name: loradock-executor, newTag: 0.1.0}
  - {name: loradock-gateway, newTag: 0.1.0}

configMapGenerator:
  - name: servers
    literals:
      - LORADOCK_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
      - LORADOCK_HOST=0.0.0.0
      - LORADOCK_PORT=50051
      - LORADOCK_METRICS_PORT=9100
      - LORADOCK_LOG_FORMAT=json
      # On SIGTERM, health goes down, the proxy has 10 s to notice, and open calls get 120 s more.
      - LORADOCK_DRAIN_DELAY=10
      - LORADOCK_GRACE=120
