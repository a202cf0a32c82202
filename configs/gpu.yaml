# One GPU with 24 GB or more.
http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: treeserve
    import_path: deployments.app:build_app
    args:
      target:
        model: Qwen/Qwen3-8B
        num_gpus: 1
        engine_args:
          max_model_len: 16384
