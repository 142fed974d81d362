# promtool test rules alerts_test.yml
# The series are made up. Host "bad" must set off each alert, and host "fine" none.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'kfd_resets_total{host="bad",gpu_id="1"}', values: "0x24 1x10"}
      - {series: 'kfd_resets_total{host="fine",gpu_id="1"}', values: "0 1x34"}
      - {series: 'kfd_vm_faults_total{host="bad",gpu_id="1"}', values: "0x24 1x10"}
      - {series: 'kfd_vm_faults_total{host="fine",gpu_id="1"}', values: "7x20 0x14"}
      - {series: 'kfd_open_stall_age_seconds{host="bad",job_id="7",gpu_id="1"}', values: "0+60x35"}
      - {series: 'kfd_open_stall_age_seconds{host="fine",job_id="7",gpu_id="1"}', values: "20x35"}
      - {series: 'kfd_open_stall_age_seconds{host="fine",job_id="7",gpu_id="2"}', values: "20x35"}
      - {series: 'kfd_stall_seconds_total{host="bad",job_id="7",gpu_id="1"}', values: "0+6x35"}
      - {series: 'kfd_stall_seconds_total{host="fine",job_id="7",gpu_id="1"}', values: "0+2x35"}
      - {series: 'kfd_stall_seconds_total{host="fine",job_id="7",gpu_id="2"}', values: "0+2x35"}
      - series: 'kfd_migrated_bytes_total{host="bad",job_id="7",gpu_id="1",direction="to_gpu"}'
        values: "0+9000000000x35"
      - series: 'kfd_migrated_bytes_total{host="bad",job_id="7",gpu_id="1",direction="to_host"}'
        values: "0+9000000000x35"
      - series: 'kfd_migrated_bytes_total{host="fine",job_id="7",gpu_id="1",direction="to_gpu"}'
        values: "0+90000000000x35"
      - series: 'kfd_migrated_bytes_total{host="fine",job_id="7",gpu_id="1",direction="to_host"}'
        values: "0x35"
      - series: 'kfd_last_incident_timestamp_seconds{host="bad",incident="smu-hang",pci_address="0000:0a:00.0",fatal="true"}'
        values: "_x24 1500x10"
      - series: 'kfd_last_incident_timestamp_seconds{host="fine",incident="smu-hang",pci_address="0000:0a:00.0",fatal="true"}'
        values: "0x35"
      - series: 'kfd_last_incident_timestamp_seconds{host="fine",incident="throttled",pci_address="0000:0a:00.0",fatal="false"}'
        values: "_x24 1500x10"
      - series: 'kfd_last_incident_timestamp_seconds{host="bad",incident="hardware-error",pci_address="0000:0a:00.0",fatal="false"}'
        values: "_x24 1500x10"
      - series: 'kfd_stall_cause_seconds_total{host="bad",job_id="7",cause="compaction"}'
        values: "0+6x35"
      - series: 'kfd_stall_cause_seconds_total{host="fine",job_id="7",cause="madvise"}'
        values: "0+6x35"
      - {series: 'kfd_throttle_events_total{host="bad",gpu_id="1"}', values: "0+1x35"}
      - {series: 'kfd_throttle_events_total{host="fine",gpu_id="1"}', values: "0x24 1x10"}
      - {series: 'kfd_loss_gaps_total{host="bad",where="driver"}', values: "0+5x35"}
      - {series: 'kfd_loss_gaps_total{host="fine",where="driver"}', values: "0x27 9x7"}
      - {series: 'kfd_tracer_info{host="bad",coverage="device"}', values: "1x35"}
      - {series: 'kfd_tracer_info{host="fine",coverage="all"}', values: "1x35"}
      - {series: 'up{job="kfd-tracer",instance="bad"}', values: "1x9 0x25"}
      - {series: 'up{job="kfd-tracer",instance="fine"}', values: "1x28 0x6"}
      - {series: 'kfd_tracer_up{host="bad"}', values: "1x9 0x25"}
      - {series: 'kfd_tracer_up{host="fine"}', values: "1x35"}
      - {series: 'node_textfile_mtime_seconds{instance="bad",file="kfd-tracer.prom"}', values: "0x35"}
      - {series: 'node_textfile_mtime_seconds{instance="fine",file="kfd-tracer.prom"}', values: "0+60x35"}
    promql_expr_test:
      - expr: count by (alertname, host, instance) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="GpuReset",host="bad"}', value: 1}
          - {labels: '{alertname="GpuVmFault",host="bad"}', value: 1}
          - {labels: '{alertname="GpuIncident",host="bad"}', value: 1}
          - {labels: '{alertname="GpuDegraded",host="bad"}', value: 1}
          - {labels: '{alertname="HostStallsGpuJobs",host="bad"}', value: 1}
          - {labels: '{alertname="GpuJobStuck",host="bad"}', value: 1}
          - {labels: '{alertname="GpuJobStalling",host="bad"}', value: 1}
          - {labels: '{alertname="GpuMemoryPingPong",host="bad"}', value: 1}
          - {labels: '{alertname="GpuThrottling",host="bad"}', value: 1}
          - {labels: '{alertname="KfdTracerLosingRecords",host="bad"}', value: 1}
          - {labels: '{alertname="KfdTracerBlind",host="bad"}', value: 1}
          - {labels: '{alertname="KfdTracerDown",host="bad"}', value: 1}
          - {labels: '{alertname="KfdTracerDown",instance="bad"}', value: 2}
    alert_rule_test:
      - alertname: GpuReset
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, host: bad, gpu_id: "1"}
            exp_annotations: {summary: GPU 1 of bad was reset}
      - alertname: GpuDegraded
        eval_time: 30m
        exp_alerts:
          - exp_labels:
              {severity: warning, host: bad, incident: hardware-error, pci_address: "0000:0a:00.0", fatal: "false"}
            exp_annotations: {summary: "hardware-error on bad, GPU 0000:0a:00.0"}
