groups:
  - name: ackord
    rules:
      # A queue's figures under one name, from the bundled broker or from RabbitMQ.
      - record: ackord:queue_messages_ready
        expr: max by (vhost, queue) (ackord_broker_queue_messages_ready or rabbitmq_detailed_queue_messages_ready)
      - record: ackord:queue_consumers
        expr: max by (vhost, queue) (ackord_broker_queue_consumers or rabbitmq_detailed_queue_consumers)

      - alert: AckordOutboxStuck
        expr: |
          max by (job) (ackord_outbox_oldest_age_seconds) > 120
          or max by (job) (ackord_outbox_parked_rows) > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "Messages of {{ $labels.job }} are not leaving its outbox"
          runbook_url: docs/runbook.md#ackordoutboxstuck

      # The second half is for a broker that is embedded, or not scraped.
      - alert: AckordDeadLetters
        expr: |
          sum by (queue) (
            label_replace(ackord:queue_messages_ready{queue=~".+[.]dead"}, "queue", "$1", "queue", "(.+)[.]dead")
          ) > 0
          or sum by (queue) (increase(ackord_deliveries_total{outcome="parked"}[5m])) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.queue }} has dead letters"
          runbook_url: docs/runbook.md#ackorddeadletters

      - alert: AckordUnroutable
        expr: sum by (job) (increase(ackord_publish_returns_total[5m])) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Messages of {{ $labels.job }} match no queue"
          runbook_url: docs/runbook.md#ackordunroutable

      - alert: AckordBrokerNacks
        expr: sum by (job) (increase(ackord_publish_nacks_total[5m])) > 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "The broker refuses messages of {{ $labels.job }}"
          runbook_url: docs/runbook.md#ackordbrokernacks

      - alert: AckordConsumerNacks
        expr: |
          sum by (job, queue) (rate(ackord_consumer_nacks_total[5m]))
            / sum by (job, queue) (rate(ackord_deliveries_total[5m])) > 0.1
          or max by (job, queue) (ackord_breaker_open) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The handlers of {{ $labels.queue }} keep failing"
          runbook_url: docs/runbook.md#ackordconsumernacks

      # It waits longer than its window, so the one burst after a restart does not fire it.
      - alert: AckordDuplicateSpike
        expr: |
          sum by (job, queue) (rate(ackord_duplicates_total[5m]))
            / sum by (job, queue) (rate(ackord_deliveries_total[5m])) > 0.1
          and sum by (job, queue) (increase(ackord_duplicates_total[5m])) > 20
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Over a tenth of the deliveries to {{ $labels.queue }} are duplicates"
          runbook_url: docs/runbook.md#ackordduplicatespike

      - alert: AckordLostLeases
        expr: sum by (job, queue) (increase(ackord_lost_leases_total[10m])) > 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "A message of {{ $labels.queue }} may have been handled twice"
          runbook_url: docs/runbook.md#ackordlostleases

      - alert: AckordStoreDown
        expr: |
          min by (job, queue) (ackord_store_up) == 0
          or sum by (job) (increase(ackord_outbox_errors_total[1m])) > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "The {{ if $labels.queue }}dedup store{{ else }}outbox{{ end }} of {{ or $labels.queue $labels.job }} is failing"
          runbook_url: docs/runbook.md#ackordstoredown

      - alert: AckordNoConsumer
        expr: |
          ackord:queue_messages_ready{queue!~".+[.](dead|retry[.].+)"} > 0
          and ackord:queue_consumers == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.queue }} has messages and no consumer"
          runbook_url: docs/runbook.md#ackordnoconsumer

      - alert: AckordBrokerBlocked
        expr: |
          max by (job) (
            ackord_publish_blocked > 0
            or ackord_broker_disk_alarm > 0
            or ackord_broker_memory_alarm > 0
            or rabbitmq_alarms_free_disk_space_watermark > 0
            or rabbitmq_alarms_memory_used_watermark > 0
          )
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The broker blocks publishers, says {{ $labels.job }}"
          runbook_url: docs/runbook.md#ackordbrokerblocked

      # Only for jobs that have shown the metrics of Ackord or of a broker.
      - alert: AckordTargetDown
        expr: |
          up == 0
          and on (job) max by (job) (
            last_over_time(ackord_publish_nacks_total[1d])
            or last_over_time(ackord_broker_queues[1d])
            or last_over_time(rabbitmq_identity_info[1d])
            or last_over_time(ackord_broker_queue_consumers[1d])
          )
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.job }} at {{ $labels.instance }} gives no metrics, so its other alerts are silent"
          runbook_url: docs/runbook.md#ackordtargetdown
