global:
  scrape_interval: 10s  # Grafana's data source repeats it, as timeInterval
  evaluation_interval: 30s

rule_files:
  - rules.yml

scrape_configs:
  - job_name: forerun
    static_configs:
      # One address for each application. Any router reports every replica, so a second would count everything twice.
      - targets: ["127.0.0.1:8000"]
