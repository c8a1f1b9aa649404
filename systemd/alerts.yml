groups:
  - name: runstow
    rules:
      - alert: RunstowAgentSilent
        expr: time() - runstow_last_scan_timestamp_seconds > 1800
        for: 10m
        annotations:
          summary: "The runstow agent on {{ $labels.instance }} has finished no scan for 30 minutes"
      - alert: RunstowNeedsAttention
        expr: runstow_attention_findings > 0
        for: 15m
        annotations:
          summary: "Run `runstow status` on {{ $labels.instance }}"
      # It ends when the job is started again, or after a day.
      - alert: RunstowJobDied
        expr: time() - runstow_last_death_timestamp_seconds < 86400 and ignoring (state) runstow_jobs{state="died"} > 0
        for: 5m
        annotations:
          summary: "A job on {{ $labels.instance }} has died and is not running again; see `runstow status`"
      - alert: RunstowRepairWaiting
        expr: runstow_runs{state="waiting"} > 0
        for: 30m
        annotations:
          summary: "A run on {{ $labels.instance }} waits for a repair, and may not resume until then; see `runstow status`"
      - alert: RunstowPushBehind
        expr: runstow_push_lag_seconds > 1800
        for: 5m
        annotations:
          summary: "{{ $labels.instance }} has held the only copy of some artifacts for 30 minutes"
      - alert: RunstowDiskLow
        expr: runstow_free_bytes < 10e9
        for: 10m
        annotations:
          summary: "The store's disk on {{ $labels.instance }} has under 10 GB free"
