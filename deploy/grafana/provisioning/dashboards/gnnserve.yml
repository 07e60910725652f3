apiVersion: 1
providers:
  - name: gnnserve
    type: file
    options:
      path: /etc/grafana/dashboards
