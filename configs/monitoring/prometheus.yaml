# Scrapes `treeserve serve --metrics-port 8080` on the same host, or the nodes of a Ray cluster.
# Ray asks for its token, so first write the server's RAY_AUTH_TOKEN to ray-token, beside this file.
global:
  scrape_interval: 15s

scrape_configs:
  - job_name: treeserve
    authorization:
      credentials_file: ray-token
    static_configs:
      - targets: ["127.0.0.1:8080"]
    # For a cluster, run Prometheus on the head node, and use this in place of static_configs.
    # Ray keeps every node's address in the file.
    # file_sd_configs:
    #   - files: [/tmp/ray/prom_metrics_service_discovery.json]
