# One run, whose learner is at learner:9400. For another run, add both jobs again with other names and another `run`.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: asyncrl-learner
    static_configs:
      - targets: ["learner:9400"]
        labels: { run: main, role: learner }

  # The learner lists its workers as they come and go.
  - job_name: asyncrl-workers
    http_sd_configs:
      - url: http://learner:9400/targets
        refresh_interval: 15s
    relabel_configs:
      - { target_label: run, replacement: main }
      - { target_label: role, replacement: worker }
