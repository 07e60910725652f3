# docker compose up                          the demo and its console, Prometheus and Grafana
# BUNDLE=./karate.bundle docker compose up   your own bundle
# docs/deploying.md has the rest.
name: gnnserve

x-confined: &confined
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  tmpfs: ["/tmp:mode=1777"]

x-server: &server
  <<: *confined
  image: gnnserve:0.2.0-cpu
  # The demo and each bundle, by its folder's name, have a state folder of their own.
  entrypoint:
    - sh
    - -c
    - |
      if [ -z "$$BUNDLE" ]; then exec gnnserve demo --state-dir /state/demo; fi
      exec gnnserve serve /bundle --state-dir "/state/bundles/$$(basename "$$BUNDLE")"
  # Your own settings go in this file, which reaches every server whatever files -f names.
  env_file:
    - path: .env
      required: false
  environment:
    BUNDLE: ${BUNDLE:-}
    GNNSERVE_HTTP_PORT: 8080
    GNNSERVE_HTTP_HOSTS: ${GNNSERVE_HTTP_HOSTS:-gnnserve,gnnserve-2}
    # These are also passed on from the shell, if they are set there.
    GNNSERVE_READ_TOKEN:
    GNNSERVE_WRITE_TOKEN:
    GNNSERVE_LOG_FORMAT:
  stop_grace_period: 30s # This is longer than --shutdown-grace-seconds.

# A repack changes the folder in place, so this mount sees it. The demo does not read it.
x-bundle: &bundle
  type: bind
  source: ${BUNDLE:-./examples}
  target: /bundle
  read_only: true
  bind:
    create_host_path: false

x-secrets: &secrets
  <<: *bundle
  source: ${SECRETS:-./deploy/secrets}
  target: /secrets

services:
  gnnserve:
    <<: *server
    pull_policy: build
    build:
      context: .
      args:
        VARIANT: cpu
    volumes: [*bundle, *secrets, "state:/state"]
    ports:
      - 127.0.0.1:50051:50051
      - 127.0.0.1:9551:9551
      - 127.0.0.1:${CONSOLE_PORT:-8080}:8080

  # Only docker-compose.replicas.yml turns this one on. It stands here so that other files, such as
  # the GPU's, can give both servers their settings with or without that file.
  gnnserve-2:
    <<: *server
    profiles: [turned-on-by-the-replicas-file]
    pull_policy: never # The first server builds the image.
    volumes: [*bundle, *secrets]
    ports:
      - 127.0.0.1:50052:50051
      - 127.0.0.1:9552:9551
      - 127.0.0.1:${CONSOLE_PORT_2:-8081}:8080

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    ports:
      - 127.0.0.1:9090:9090

  grafana:
    <<: *confined
    image: grafana/grafana:12.1.1
    environment:
      # No login: anyone on this machine may look, and nobody may change anything.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_LOG_LEVEL: warn
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/gnnserve.json
    volumes:
      - ./deploy/grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./deploy/grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    ports:
      - 127.0.0.1:3000:3000
    depends_on: [prometheus]

volumes:
  state:
  prometheus:
  grafana:
