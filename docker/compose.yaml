# A team's registry on one machine. Trainers and evaluators come in through `server`, with a token.
# docs/deployment.md explains it.
name: tensorkeep

x-credentials: &credentials
  AWS_ACCESS_KEY_ID: ${S3_ACCESS_KEY:?set it in docker/.env}
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?set it in docker/.env}

x-environment: &environment
  <<: *credentials
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_REGION: us-east-1
  TENSORKEEP_URL: postgresql://tensorkeep@postgres:5432/tensorkeep
  # Outside the URL, where it needs no escaping.
  PGPASSWORD: ${POSTGRES_PASSWORD:?set it in docker/.env}

x-health: &health
  interval: 10s
  timeout: 10s
  start_period: 2m

x-tensorkeep: &tensorkeep
  image: tensorkeep
  pull_policy: never
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  environment: *environment
  volumes: ["cache:/data"]
  depends_on:
    migrate: {condition: service_completed_successfully}

services:
  postgres:
    image: postgres:15
    restart: unless-stopped
    command: [postgres, -c, max_connections=300]
    environment:
      POSTGRES_USER: tensorkeep
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in docker/.env}
    # This port and that of `s3` are only for clients that connect directly.
    ports: ["${DIRECT_ADDRESS:-${ADDRESS}}:5432:5432"]
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      <<: *health
      test: [CMD, pg_isready, --host=127.0.0.1, --port=5432, --username=tensorkeep]

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    # Only the S3 gateway asks for credentials, so the other parts stay on loopback.
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -master.peers=none
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port=8333
      - -s3.port.iceberg=0
    environment:
      <<: *credentials
      # One volume at a time, not seven.
      WEED_MASTER_VOLUME_GROWTH_COPY_1: "1"
    ports: ["${DIRECT_ADDRESS:-${ADDRESS}}:8333:8333"]
    volumes: ["s3:/data"]
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]

  bucket:
    image: chrislusf/seaweedfs:4.18
    network_mode: service:s3
    entrypoint:
      - sh
      - -c
      - |
        admin() { echo "$$1" | weed shell -master=127.0.0.1:9333; }
        admin s3.bucket.list | grep -qw checkpoints || admin "s3.bucket.create -name checkpoints"
    depends_on:
      s3: {condition: service_healthy}

  migrate:
    <<: *tensorkeep
    build: {context: .., dockerfile: docker/Dockerfile, args: [PIP_EXTRA_INDEX_URL]}
    restart: "no"
    # At the first start there is nothing to migrate. `init` fails unless the schema is current.
    command:
      - sh
      - -c
      - |
        tensorkeep migrate
        tensorkeep init --store s3://checkpoints/registry --mlflow http://${ADDRESS}:5000
    depends_on:
      postgres: {condition: service_healthy}
      bucket: {condition: service_completed_successfully}

  mlflow:
    <<: *tensorkeep
    command:
      - mlflow
      - server
      - --host=0.0.0.0
      - --port=5000
      - --workers=1
      - --allowed-hosts=${ADDRESS}:5000,127.0.0.1:5000
      - --cors-allowed-origins=http://${ADDRESS}:5000
      - --backend-store-uri=postgresql+psycopg://tensorkeep@postgres:5432/tensorkeep
      - --artifacts-destination=/data/artifacts
    environment:
      <<: *environment
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    ports: ["${ADDRESS}:5000:5000"]
    volumes: ["mlflow:/data"]
    healthcheck:
      <<: *health
      test: [CMD, curl, -fsS, "http://127.0.0.1:5000/health"]

  server:
    <<: *tensorkeep
    command: [tensorkeep, serve, --host=0.0.0.0, --port=8000]
    ports: ["${ADDRESS:?set it in docker/.env}:8000:8000"]
    healthcheck:
      <<: *health
      test: [CMD, curl, -fsS, "http://127.0.0.1:8000/healthz"]

  # Apart from the server, so that a compaction takes no time from trainers' uploads.
  scheduler:
    <<: *tensorkeep
    command: [tensorkeep, schedule, "--every=${SCHEDULE_EVERY:-1h}"]
    depends_on:
      mlflow: {condition: service_healthy}
    healthcheck:
      <<: *health
      interval: 1m
      # That it reaches the catalog. The server's /metrics tells when its last pass was.
      test: [CMD, tensorkeep, policy, show]

  dashboard:
    <<: *tensorkeep
    command: [tensorkeep, ui, --host=0.0.0.0, --port=8501]
    environment:
      <<: *environment
      TENSORKEEP_UI_PASSWORD: ${DASHBOARD_PASSWORD:?set it in docker/.env}
    ports: ["${ADDRESS}:8501:8501"]
    healthcheck:
      <<: *health
      test: [CMD, curl, -fsS, "http://127.0.0.1:8501/_stcore/health"]

volumes:
  postgres:
  s3:
  mlflow:
  cache:
