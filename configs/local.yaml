# A small model and its drafter on this machine: on its GPU if it has one, and otherwise on its CPUs.
# The embedder is always on the CPUs.
http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: treeserve
    import_path: deployments.app:build_app
    args:
      target:
        model: HuggingFaceTB/SmolLM2-1.7B-Instruct
        tool_parser: hermes
      draft:
        model: HuggingFaceTB/SmolLM2-135M-Instruct
        # It speeds this model up on CPUs, but not on a fast GPU.
        standby_on_gpu: true
        engine_args:
          kv_cache_memory_bytes: 500000000
      embedder:
        model: sentence-transformers/all-MiniLM-L6-v2
        # It starts with the first request that needs it.
        autoscaling:
          min_replicas: 0
          max_replicas: 1
          downscale_to_zero_delay_s: 3600
