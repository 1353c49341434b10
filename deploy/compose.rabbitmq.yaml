# The same on RabbitMQ:  docker compose --file compose.yaml --file compose.rabbitmq.yaml up --build --wait
services:
  broker:
    build: !reset null
    image: rabbitmq:4.2-management-alpine
    # RabbitMQ finds its data by the host's name.
    hostname: broker
    user: rabbitmq
    read_only: false
    environment: !override
      RABBITMQ_DEFAULT_USER: ackord
      RABBITMQ_DEFAULT_PASS: ${BROKER_PASSWORD:?run ./make-env}
    volumes: !override ["rabbitmq:/var/lib/rabbitmq"]
    healthcheck:
      test: [CMD, nc, -z, 127.0.0.1, "5672"]

  prometheus:
    secrets: !reset []
    volumes:
      - ./prometheus/prometheus.rabbitmq.yml:/etc/prometheus/prometheus.yml:ro

volumes:
  rabbitmq:
