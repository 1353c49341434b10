apiVersion: 1
providers:
  - name: Ackord
    folder: Ackord
    type: file
    options: { path: /etc/grafana/dashboards }
