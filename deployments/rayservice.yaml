# forerun on Kubernetes, for KubeRay 1.6 or later. It has never been applied to a cluster: docs/cloud.md.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: forerun
spec:
  rayClusterDeletionDelaySeconds: 600  # after an upgrade, the old cluster has this long to finish its streams
  serveConfigV2: |
    proxy_location: EveryNode  # KubeRay calls a worker ready only while it has a proxy
    http_options:
      host: 0.0.0.0
      port: 8000
    logging_config:
      log_level: WARNING
      enable_access_log: false
    applications:
      - name: forerun
        import_path: deployments.app:build
        runtime_env:  # keeps the args, and any api_key among them, out of Serve's log
          env_vars: {__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR: deployments.logs.hide_arguments}
        args:  # the flags of `forerun serve`, with underscores: docs/flags.md
          model: HuggingFaceTB/SmolLM2-1.7B-Instruct
          kernels: triton  # no GPU may be up yet when the application is built
          data_parallel_size: 1
          max_replicas: 4
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      idleTimeoutSeconds: 600
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # keeps ranks off the pod that runs the router
        disable-usage-stats: "true"
      template:
        metadata:
          annotations:
            cluster-autoscaler.kubernetes.io/safe-to-evict: "false"  # every stream passes through this pod
        spec:
          terminationGracePeriodSeconds: 630
          containers:
            - name: head
              image: &image registry.example.com/forerun:0.1.0  # built from deployments/Dockerfile
              env: &environment  # the same in every pod, since Serve may build the application in any
                - name: FORERUN_API_KEY
                  valueFrom:
                    secretKeyRef: {name: forerun, key: api-key}
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: forerun, key: hf-token, optional: true}
                - name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S  # how long Ray drains after SIGTERM; 30 by default
                  value: "600"
                - name: RAY_SERVE_PROXY_USE_GRPC  # with the next, lets a slow client hold back its own request
                  value: "1"
                - name: RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP
                  value: "0"
                - name: RAY_worker_niceness  # Serve's proxy would run at nice 15
                  value: "0"
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                requests: {cpu: "4", memory: 12Gi}
                limits: {cpu: "4", memory: 12Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 630
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: *image
                env: *environment
                resources:
                  requests: {cpu: "6", memory: 24Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "6", memory: 24Gi, nvidia.com/gpu: "1"}
