# docker compose -f ops/docker/compose.yaml up --build --scale worker=2
# It trains the quickstart. For your own run, mount its folder in the learner and the workers, and name its config.
name: asyncrl

x-asyncrl: &asyncrl
  image: asyncrl
  init: true
  restart: on-failure # with no limit, so that it outlasts an outage of the model hub
  stop_grace_period: 30s
  environment: { OMP_NUM_THREADS: "1" }
  healthcheck:
    test: [CMD, python3, -c, "from urllib.request import urlopen; urlopen('http://127.0.0.1:9400/healthz', timeout=5)"]
    interval: 30s
    start_period: 10m

services:
  learner:
    <<: *asyncrl
    build: { context: ../.., dockerfile: ops/docker/Dockerfile }
    pull_policy: build
    command:
      - learner
      - arithmetic
      - run_dir=/runs/main
      - learner.listen=tcp://0.0.0.0:5555
      - learner.metrics_host=0.0.0.0
      - learner.metrics_port=9400
    volumes: ["runs:/runs", "cache:/cache"]

  worker:
    <<: *asyncrl
    pull_policy: never  # It runs the image that the learner's service builds.
    command:
      - rollout
      - --learner=tcp://learner:5555
      - --key=/runs/main/worker.key
      - rollout.metrics_host=0.0.0.0
      - rollout.metrics_port=9400
    volumes: ["runs:/runs:ro", "cache:/cache"]
    depends_on: [learner]

  prometheus:
    image: prom/prometheus:v2.53.0
    restart: unless-stopped
    volumes: ["../prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:12.3.0
    restart: unless-stopped
    environment: { GF_AUTH_ANONYMOUS_ENABLED: "true" }
    volumes:
      - ../grafana/provisioning:/etc/grafana/provisioning:ro
      - ../grafana/dashboard.json:/etc/grafana/asyncrl/dashboard.json:ro
    ports: ["127.0.0.1:3000:3000"]

volumes:
  runs:
  cache:
  prometheus:
