global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # One job for each service: its name is the dashboards' "service".
  - job_name: orders
    static_configs: [{ targets: ["orders:9464"] }]

  - job_name: broker
    static_configs: [{ targets: ["broker:15672"] }]

  # Queues' names take a login with the monitoring role.
  - job_name: broker-queues
    metrics_path: /metrics/queues
    basic_auth: { username: ackord, password_file: /run/secrets/broker_password }
    static_configs: [{ targets: ["broker:15672"] }]
