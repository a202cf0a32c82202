# An autoscaling Ray cluster, for `serve deploy`. Set RAY_AUTH_TOKEN on every node, and also
# TREESERVE_API_KEY, without which this does not start. docs/deploy.md has the commands.
http_options:
  host: 0.0.0.0
  port: 8000

applications:
  - name: treeserve
    import_path: deployments.app:build_app
    args:
      target:
        model: Qwen/Qwen3-8B
        # Given, because the cluster may have no GPU node yet.
        num_gpus: 1
        num_cpus: 2
        tool_parser: hermes
        autoscaling:
          min_replicas: 0
          max_replicas: 8
          target_queued_tokens: 200000
          downscale_delay_s: 300
          downscale_to_zero_delay_s: 1800
        engine_args:
          max_model_len: 16384
          reasoning_parser: qwen3
      draft:
        model: Qwen/Qwen3-0.6B
        num_gpus: 1
        num_cpus: 2
        autoscaling:
          min_replicas: 0
          max_replicas: 2
        engine_args:
          max_model_len: 16384
      embedder:
        model: sentence-transformers/all-MiniLM-L6-v2
        num_cpus: 2
        autoscaling:
          min_replicas: 0
          max_replicas: 8
      router:
        num_cpus: 1
        autoscaling:
          min_replicas: 2
          max_replicas: 8
      # Long enough for a new node to boot and load the model.
      timeout_ms: 1200000
