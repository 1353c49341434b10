# The order example with all its servers:  ./make-env && docker compose up --build --wait
name: ackord

x-service: &service
  restart: unless-stopped
  security_opt: ["no-new-privileges:true"]

x-checking: &checking
  interval: 5s
  timeout: 5s
  retries: 6
  start_period: 60s

services:
  orders:
    <<: *service
    build: { context: .., dockerfile: deploy/Dockerfile, target: orders }
    # `docker compose exec orders ackord …` reads these too.
    environment:
      ACKORD_BROKER: amqp://ackord:${BROKER_PASSWORD:?run ./make-env}@broker:5672
      ACKORD_MANAGEMENT: http://broker:15672
      ACKORD_DEDUP: redis://:${REDIS_PASSWORD:?run ./make-env}@redis:6379
      ACKORD_OUTBOX: postgres://shop:${POSTGRES_PASSWORD:?run ./make-env}@postgres:5432/shop
    ports: ["127.0.0.1:8080:8080"]
    read_only: true
    cap_drop: [ALL]
    # Running handlers get 25 seconds.
    stop_grace_period: 40s
    depends_on:
      broker: { condition: service_healthy }
      redis: { condition: service_healthy }
      postgres: { condition: service_healthy }
    healthcheck:
      <<: *checking
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9464/ready"]

  broker:
    <<: *service
    build: { context: .., dockerfile: deploy/Dockerfile, target: ackord }
    environment:
      ACKORD_ADMIN_USER: ackord
      ACKORD_ADMIN_PASSWORD: ${BROKER_PASSWORD:?run ./make-env}
    ports: ["127.0.0.1:5672:5672", "127.0.0.1:15672:15672"]
    volumes: ["broker:/var/lib/ackord"]
    read_only: true
    cap_drop: [ALL]
    healthcheck:
      <<: *checking
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:15672/metrics"]

  redis:
    <<: *service
    image: redis:8-alpine
    command: [redis-server, /etc/redis/redis.conf, --requirepass, "${REDIS_PASSWORD:?run ./make-env}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?run ./make-env}
    volumes: ["./redis/redis.conf:/etc/redis/redis.conf:ro", "redis:/data"]
    healthcheck:
      <<: *checking
      test: [CMD-SHELL, "redis-cli ping | grep -q PONG"]

  postgres:
    <<: *service
    image: postgres:17-alpine
    environment:
      POSTGRES_USER: shop
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run ./make-env}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      <<: *checking
      # Over TCP, which the server that sets up the database does not open.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, shop]

  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    secrets: [broker_password]
    volumes:
      - ./prometheus/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    healthcheck:
      <<: *checking
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]

  grafana:
    <<: *service
    image: grafana/grafana:13.2.2
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?run ./make-env}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/delivery.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    depends_on:
      prometheus: { condition: service_healthy }
    healthcheck:
      <<: *checking
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]

secrets:
  broker_password: { environment: BROKER_PASSWORD }

volumes:
  broker:
  redis:
  postgres:
  prometheus:
  grafana:
