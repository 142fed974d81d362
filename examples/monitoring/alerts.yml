# Alert rules for kfd-tracer's metrics. alerts_test.yml shows what sets each one off.
# The thresholds are starting points, and were not tuned on a real cluster.
groups:
  - name: kfd-tracer
    rules:
      - alert: GpuReset
        expr: increase(kfd_resets_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "GPU {{ $labels.gpu_id }} of {{ $labels.host }} was reset"

      - alert: GpuVmFault
        expr: increase(kfd_vm_faults_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A job made a forbidden memory access on GPU {{ $labels.gpu_id }} of {{ $labels.host }}"

      # From the kernel log: a hung scheduler or ring, an uncorrectable error, the OOM killer.
      - alert: GpuIncident
        expr: >
          time() - kfd_last_incident_timestamp_seconds{fatal="true", incident!~"gpu-reset|vm-fault"}
          < 600
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.incident }} on {{ $labels.host }}, GPU {{ $labels.pci_address }}"
          description: "To see what happened, run there: kfd-tracer report /var/lib/kfd-tracer --around {{ $labels.incident }}"

      # The GPU carries on, but slower or with errors that it had to correct.
      - alert: GpuDegraded
        expr: >
          time() - kfd_last_incident_timestamp_seconds{fatal="false", incident!="throttled"} < 600
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.incident }} on {{ $labels.host }}, GPU {{ $labels.pci_address }}"

      # The driver reports one stall on each GPU of the process, hence max and not sum.
      - alert: GpuJobStuck
        expr: max by (host, job_id) (kfd_open_stall_age_seconds) > 30
        labels: {severity: critical}
        annotations:
          summary: "The GPU work of {{ $labels.job_id }} on {{ $labels.host }} has been stopped for over 30 s"

      - alert: GpuJobStalling
        expr: max by (host, job_id) (rate(kfd_stall_seconds_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_id }} on {{ $labels.host }} keeps losing time to stalls"

      # The kernel named the host's memory management, which the job's owner cannot mend.
      - alert: HostStallsGpuJobs
        expr: >
          sum by (host, cause) (rate(kfd_stall_cause_seconds_total{
            cause=~"compaction|reclaim|khugepaged|ksm|numa_balancing|writeback"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Jobs on {{ $labels.host }} keep being stopped by the host's {{ $labels.cause }}"

      - alert: GpuMemoryPingPong
        expr: >
          min by (host, job_id) (
            sum by (host, job_id, direction) (rate(kfd_migrated_bytes_total[5m]))
          ) > 100 * 1024 * 1024
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_id }} on {{ $labels.host }} moves over 100 MiB/s each way"

      - alert: GpuThrottling
        expr: increase(kfd_throttle_events_total[15m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu_id }} of {{ $labels.host }} keeps slowing itself down"

      - alert: KfdTracerLosingRecords
        expr: rate(kfd_loss_gaps_total[5m]) > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "Totals for {{ $labels.host }} are lower bounds: records are lost at the {{ $labels.where }}"

      - alert: KfdTracerBlind
        expr: kfd_tracer_info{coverage=~"none|device"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "kfd-tracer sees no job on {{ $labels.host }}: run kfd-tracer doctor there"

      # In turn: it does not answer; its trace has ended; its textfile is no longer rewritten.
      - alert: KfdTracerDown
        expr: >
          up{job="kfd-tracer"} == 0
          or kfd_tracer_up == 0
          or time() - node_textfile_mtime_seconds{file=~".*kfd-tracer.*"} > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "kfd-tracer is not recording on {{ or $labels.host $labels.instance }}"
