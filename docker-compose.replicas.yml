# POSTGRES_PASSWORD=... docker compose -f docker-compose.yml -f docker-compose.replicas.yml up
# Two replicas, on ports 50051 and 50052, that share a log in PostgreSQL. See docs/replicas.md.
x-replica: &replica
  environment:
    GNNSERVE_DATABASE: ${GNNSERVE_DATABASE:-postgresql://gnnserve@postgres/gnnserve}
    PGPASSWORD: &password ${POSTGRES_PASSWORD:?choose a password for the database}
  depends_on:
    postgres:
      condition: service_healthy

services:
  gnnserve:
    <<: *replica
    volumes:
      - replica-1:/state

  gnnserve-2:
    <<: *replica
    profiles: !reset []
    volumes:
      - replica-2:/state

  postgres:
    image: postgres:17.6-bookworm
    restart: unless-stopped
    user: postgres
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    tmpfs: ["/tmp:mode=1777", "/var/run/postgresql:mode=1777"]
    environment:
      POSTGRES_USER: gnnserve
      POSTGRES_PASSWORD: *password
    healthcheck:
      # Over TCP, on which it does not listen while it first sets itself up.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=gnnserve]
      interval: 2s
      retries: 30
    volumes:
      - postgres:/var/lib/postgresql/data

  prometheus:
    command: [--config.file=/etc/prometheus/replicas.yml, --storage.tsdb.path=/prometheus]

volumes:
  replica-1:
  replica-2:
  postgres:
