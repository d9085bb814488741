apiVersion: 1

providers:
  - name: forerun
    type: file
    options:
      path: /etc/grafana/dashboards
