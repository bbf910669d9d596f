# GPU: docker compose up
# CPU: docker compose -f compose.yaml -f deploy/compose.cpu.yaml up
# docs/deployment.md has the variables and profiles.
# The servers say --allow-anonymous because their ports are published on loopback only. Set LORADOCK_API_KEY before you
# publish one further.
name: loradock

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: ${S3_ACCESS_KEY:-loradock}
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:-loradock}

x-server: &server
  LORADOCK_MODEL: ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
  LORADOCK_HOST: 0.0.0.0
  LORADOCK_API_KEY:
  HF_TOKEN:

x-checks: &checks
  interval: 5s
  timeout: 5s
  retries: 3
  start_period: 1m

services:
  seaweedfs:
    image: chrislusf/seaweedfs:4.18
    # Only the S3 port asks for keys, so the master, volume and filer ports stay inside the container.
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port=8333
      - -s3.port.iceberg=0
      - -volume.max=0
      - -master.volumeSizeLimitMB=1024
      - -master.volumePreallocate=false
      - -master.telemetry=false
    environment: *s3-keys
    volumes: [adapters:/data]
    healthcheck:
      <<: *checks
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]
    stop_grace_period: 1m
    restart: unless-stopped

  redis:
    image: redis:8.8.0-alpine
    user: redis
    # Snapshots, because an append-only file would keep stored conversations after they have expired.
    command: [redis-server, --bind, 0.0.0.0, --port, "6379", --dir, /data, --save, "60", "1"]
    volumes: [redis:/data]
    healthcheck:
      <<: *checks
      test: [CMD, redis-cli, -e, -u, "redis://127.0.0.1:6379", ping]
    restart: unless-stopped

  store:
    build: {context: ., dockerfile: deploy/Dockerfile, target: store}
    command: [store, --allow-anonymous]
    environment:
      <<: [*server, *s3-keys]
      AWS_DEFAULT_REGION: us-east-1
      AWS_EC2_METADATA_DISABLED: "true"
      LORADOCK_PORT: 50052
      LORADOCK_METRICS_PORT: 9102
      LORADOCK_DATA_DIR: /data
      LORADOCK_S3_URL: s3://loradock/adapters
      LORADOCK_S3_ENDPOINT: http://seaweedfs:8333
      LORADOCK_S3_CREATE_BUCKET: "true"
    ports: ["127.0.0.1:50052:50052"]
    volumes: [staging:/data, cache:/cache]
    depends_on:
      seaweedfs: {condition: service_healthy}
    healthcheck:
      <<: *checks
      test: [CMD, healthcheck.py, "127.0.0.1:50052"]
    stop_grace_period: 40s # longer than the 30 s that open calls get
    restart: unless-stopped

  executor:
    build: {context: ., dockerfile: deploy/Dockerfile, target: executor}
    command: [executor, --allow-anonymous, --allow-host=executor]
    environment:
      <<: *server
      LORADOCK_PORT: 50051
      LORADOCK_HTTP_PORT: 8000
      LORADOCK_METRICS_PORT: 9101
      LORADOCK_DEVICE: cuda
      LORADOCK_EXECUTOR_ID: compose # a new container finds the last one's recency order in Redis
      LORADOCK_STORE_ADDRESS: store:50052
      LORADOCK_REDIS_URL: redis://redis:6379/0
      LORADOCK_HOST_CACHE_SIZE: ${HOST_CACHE_GIB:-4}GiB
    shm_size: ${HOST_CACHE_GIB:-4}gb
    ulimits:
      memlock: -1 # the engine pins the host cache
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:8000:8000"]
    volumes: [cache:/cache]
    depends_on:
      store: {condition: service_healthy}
      redis: {condition: service_healthy}
    healthcheck:
      <<: *checks
      test: [CMD, healthcheck.py, "http://127.0.0.1:8000/health"] # which asks the gRPC server in turn
      start_period: 30m # the first start downloads the model
    init: true # reaps the engine process
    stop_grace_period: 40s
    restart: unless-stopped

  # A separate gateway, as a fleet would have. One executor needs none.
  gateway:
    profiles: [gateway]
    build: {context: ., dockerfile: deploy/Dockerfile, target: gateway}
    command: [gateway, --allow-anonymous, --allow-host=gateway]
    environment:
      LORADOCK_HOST: 0.0.0.0
      LORADOCK_PORT: 8001
      LORADOCK_ADDRESS: executor:50051
      LORADOCK_STORE_ADDRESS: store:50052
      LORADOCK_REDIS_URL: redis://redis:6379/0
    ports: ["127.0.0.1:8001:8001"]
    depends_on:
      executor: {condition: service_healthy}
    healthcheck:
      <<: *checks
      test: [CMD, healthcheck.py, "http://127.0.0.1:8001/health"]
    stop_grace_period: 40s
    restart: unless-stopped

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./deploy/monitoring/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - prometheus:/prometheus
    healthcheck:
      <<: *checks
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
    restart: unless-stopped

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.3.1
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/loradock.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./deploy/monitoring/grafana-datasource.yaml:/etc/grafana/provisioning/datasources/loradock.yaml:ro
      - ./deploy/monitoring/grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/loradock.yaml:ro
      - ./deploy/monitoring/dashboard.json:/etc/grafana/dashboards/loradock.json:ro
      - grafana:/var/lib/grafana
    depends_on:
      prometheus: {condition: service_healthy}
    healthcheck:
      <<: *checks
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]
    restart: unless-stopped

volumes:
  adapters: # the only one that needs a backup
  cache: # models and compiled kernels
  staging:
  redis:
  prometheus:
  grafana:
