# One node with four 80 GB GPUs: two replicas, each spread over two of them.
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
        num_gpus: 1
        engine_args:
          tensor_parallel_size: 2
          max_model_len: 16384
      router:
        num_replicas: 2
