# One node with four 80 GB GPUs: two replicas, each spread over two of them, and a drafter and
# an embedder in the room that they leave.
http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: treeserve
    import_path: deployments.app:build_app
    args:
      target:
        model: Qwen/Qwen3-32B
        num_replicas: 2
        num_gpus: 0.85
        tool_parser: hermes
        engine_args:
          tensor_parallel_size: 2
          max_model_len: 16384
          reasoning_parser: qwen3
      draft:
        model: Qwen/Qwen3-0.6B
        num_gpus: 0.15
        engine_args:
          max_model_len: 16384
          kv_cache_memory_bytes: 6000000000
      embedder:
        model: sentence-transformers/all-MiniLM-L6-v2
        num_gpus: 0.05
      router:
        num_replicas: 2
