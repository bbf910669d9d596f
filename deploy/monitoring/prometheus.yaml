global:
  scrape_interval: 15s

scrape_configs:
  - job_name: executor
    static_configs:
      - targets: ["executor:9101"]
  - job_name: store
    static_configs:
      - targets: ["store:9102"]
