# One GPU with 40 GB or more, which the model shares with its drafter and the embedder.
http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: treeserve
    import_path: deployments.app:build_app
    args:
      target:
        model: Qwen/Qwen3-8B
        num_gpus: 0.78
        tool_parser: hermes
        engine_args:
          max_model_len: 16384
          reasoning_parser: qwen3
      draft:
        model: Qwen/Qwen3-0.6B
        num_gpus: 0.2
        engine_args:
          max_model_len: 16384
          kv_cache_memory_bytes: 4000000000
      embedder:
        model: sentence-transformers/all-MiniLM-L6-v2
        num_gpus: 0.02
