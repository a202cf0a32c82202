# KubeRay 1.6 or later. Build YOUR_IMAGE from the Dockerfile. The key comes from a secret, which
# needs hf-token only for gated or private models:
#   kubectl create secret generic treeserve --from-literal=api-key=... --from-literal=hf-token=...
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: treeserve
spec:
  serveConfigV2: |
    http_options:
      host: 0.0.0.0
      port: 8000
    applications:
      - name: treeserve
        import_path: deployments.app:build_app
        args:
          target:
            model: Qwen/Qwen3-8B
            num_gpus: 1
            num_cpus: 2
            tool_parser: hermes
            autoscaling:
              min_replicas: 1
              max_replicas: 8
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
  rayClusterConfig:
    rayVersion: "2.61.0"
    # Ray needs a token. KubeRay makes one, gives it to every container, and sends it itself.
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: ray-head
              image: YOUR_IMAGE
              env: &env
                - name: TREESERVE_API_KEY
                  valueFrom:
                    secretKeyRef: {name: treeserve, key: api-key}
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: treeserve, key: hf-token, optional: true}
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                - {name: RAY_SERVE_PROXY_USE_GRPC, value: "1"}
                - {name: RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH, value: "2147483647"}
                - {name: RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS, value: "1"}
                - {name: VLLM_NO_USAGE_STATS, value: "1"}
              ports:
                - {containerPort: 6379, name: gcs-server}
                - {containerPort: 8265, name: dashboard}
                - {containerPort: 8000, name: serve}
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        minReplicas: 0
        maxReplicas: 10
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray-worker
                image: YOUR_IMAGE
                env: *env
                resources:
                  limits: {cpu: "8", memory: 48Gi, nvidia.com/gpu: "1"}
