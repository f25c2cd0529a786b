# Prometheus's alert rules for metrics.prom. Only `page` needs a person at night.
groups:
  - name: megatron_sdc
    rules:
      - alert: TrainingStopped
        expr: megatron_sdc_state{state="stopped"} == 1
        for: 30m
        labels: {severity: page}
        annotations:
          summary: "A verdict stopped the training in {{ $labels.dir }}, and it has not resumed."
      - alert: TrainingSilent
        expr: >
          time() - megatron_sdc_last_update_timestamp_seconds > 1800
          and on (dir) megatron_sdc_state{state=~"running|paused"} == 1
        labels: {severity: page}
        annotations:
          summary: "The training in {{ $labels.dir }} has made no step for 30 minutes."
      # A launch that fails before it trains writes no metrics.
      - alert: TrainingNotResumed
        expr: megatron_sdc_state{state="interrupted"} == 1
        for: 4h
        labels: {severity: ticket}
        annotations:
          summary: "The training in {{ $labels.dir }} saved at its time limit, and has not resumed."
      - alert: FaultyDevice
        expr: increase(megatron_sdc_incidents_total{verdict="hardware"}[1h]) > 0
        labels: {severity: ticket}
        annotations:
          summary: "The training in {{ $labels.dir }} has named a faulty GPU. Take its node out of service."
      - alert: DeviceHasStrikes
        expr: megatron_sdc_device_strikes >= 2
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.device }} has been wrong {{ $value }} times."
      - alert: ChecksPaused
        expr: megatron_sdc_state{state="paused"} == 1
        for: 1h
        labels: {severity: ticket}
        annotations:
          summary: "The checks of the training in {{ $labels.dir }} have been paused for an hour."
      - alert: NoCleanAudit
        expr: >
          megatron_sdc_steps_since_clean_audit > 1000
          and on (dir) megatron_sdc_state{state="running"} == 1
        labels: {severity: ticket}
        annotations:
          summary: "No audit of the training in {{ $labels.dir }} has passed for {{ $value }} steps."
