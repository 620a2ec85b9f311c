# The layout for a team: docker compose --file docker-compose.team.yml up --build
# docs/team.md explains it, and the four secrets that it asks for.
name: evalsvc-team

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: evalsvc
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?}

x-evalsvc: &evalsvc
  build:
    context: .
    dockerfile: docker/Dockerfile
  environment:
    <<: *s3-keys
    AWS_ENDPOINT_URL: http://s3:8333
    EVALSVC_BLOB_URL: s3://evalsvc
    EVALSVC_DATABASE_URL: postgresql://evalsvc@postgres/evalsvc
    PGPASSWORD: ${POSTGRES_PASSWORD:?}
    EVALSVC_WRITE_TOKEN: ${EVALSVC_WRITE_TOKEN:?}
    EVALSVC_READ_TOKEN: ${EVALSVC_READ_TOKEN:?}
    EVALSVC_SUBMIT_TOKEN: # these three are passed on only if they are set
    EVALSVC_PROTECTED_BRANCHES:
    EVALSVC_PUBLIC_URL:
    EVALSVC_SHUTDOWN_SECONDS: 110 # within stop_grace_period
    # Only the gateway reaches a replica, so its word on the caller's scheme can be trusted.
    FORWARDED_ALLOW_IPS: "*"
  depends_on:
    postgres: { condition: service_healthy }
    s3: { condition: service_healthy }
  mem_limit: 4g
  stop_grace_period: 2m
  restart: unless-stopped

services:
  gateway:
    image: caddy:2
    configs:
      - source: gateway
        target: /etc/caddy/Caddyfile
    ports:
      # Plain HTTP, so this machine only. Put TLS in front before you publish it further.
      - "127.0.0.1:8000:8000"
    depends_on: [replica-1, replica-2]
    restart: unless-stopped

  replica-1: *evalsvc
  replica-2: *evalsvc

  worker:
    <<: *evalsvc
    command: [evalsvc, worker]
    healthcheck: { disable: true }
    deploy: { replicas: 2 }

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: evalsvc
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, evalsvc]
      interval: 2s
      retries: 30
    volumes:
      - database:/var/lib/postgresql/data
    restart: unless-stopped

  s3:
    image: chrislusf/seaweedfs:4.18
    # Its master, volume and filer ports ask for no keys, so they stay on loopback.
    command: >-
      server -dir=/data -ip=127.0.0.1 -ip.bind=127.0.0.1 -s3 -s3.ip.bind=0.0.0.0
      -s3.port.iceberg=0 -master.telemetry=false -master.volumeSizeLimitMB=1024 -volume.max=0
    environment: *s3-keys
    healthcheck:
      # This also makes the bucket.
      test:
        - CMD-SHELL
        - >-
          echo s3.bucket.list | weed shell -master=127.0.0.1:9333 | grep -q evalsvc ||
          { echo s3.bucket.create -name evalsvc | weed shell -master=127.0.0.1:9333; false; }
      interval: 5s
      retries: 30
    volumes:
      - blobs:/data
    restart: unless-stopped

configs:
  gateway:
    content: |
      {
        admin off
        servers {
          trusted_proxies static private_ranges
        }
      }
      :8000 {
        reverse_proxy replica-1:8000 replica-2:8000 {
          lb_policy least_conn
          lb_try_duration 10s
          health_uri /readyz
          health_interval 2s
        }
      }

volumes:
  database:
  blobs:
