apiVersion: 1
providers:
  - {name: loradock, type: file, options: {path: /etc/grafana/dashboards}}
