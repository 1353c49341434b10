global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # One job for each service: its name is the dashboards' "service".
  - job_name: orders
    static_configs: [{ targets: ["orders:9464"] }]

  # The plugin rabbitmq_prometheus. In a cluster, list every node.
  - job_name: broker
    static_configs: [{ targets: ["broker:15692"] }]

  - job_name: broker-queues
    metrics_path: /metrics/detailed
    params: { family: [queue_coarse_metrics, queue_consumer_count] }
    static_configs: [{ targets: ["broker:15692"] }]
