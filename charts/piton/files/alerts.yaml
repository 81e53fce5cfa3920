groups:
  - name: piton
    rules:
      - alert: PitonCheckpointNotStored
        expr: max by (namespace, trainingjob) (piton_pending_seconds) > PENDING_SECONDS
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.trainingjob }} has a complete checkpoint that is not reaching the bucket."
      - alert: PitonNoRecentCheckpoint
        expr: >-
          time() - piton_job_last_commit_timestamp_seconds > COMMIT_AGE_SECONDS
          and on (namespace, trainingjob) piton_job_phase{phase="Running"}
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.trainingjob }} is running, but its newest checkpoint is old."
      - alert: PitonJobUnhealthy
        expr: max by (namespace, trainingjob) (piton_job_problem)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.trainingjob }} is waiting or failing; kubectl describe tj gives the cause."
      - alert: PitonJobRestartingOften
        expr: delta(piton_job_restarts[1h]) > 5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.trainingjob }} restarted more than five times in an hour."
      - alert: PitonJobFailed
        expr: piton_job_phase{phase="Failed"}
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.trainingjob }} has failed."
      - alert: PitonOperatorDown
        expr: absent(time() - piton_operator_last_resync_timestamp_seconds < 600)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The operator is down or cut off from the API server, so jobs neither finish nor restart.
