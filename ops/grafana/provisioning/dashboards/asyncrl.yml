apiVersion: 1
providers:
  - { name: asyncrl, type: file, options: { path: /etc/grafana/asyncrl } }
