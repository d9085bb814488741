http_options:
  host: 127.0.0.1  # Serve's own default is 0.0.0.0, which KubeRay needs
  port: 8000

logging_config:
  log_level: WARNING
  enable_access_log: false

applications:
  - name: forerun
    import_path: deployments.app:build
    args:  # the flags of `forerun serve`, with underscores: docs/flags.md
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      max_num_seqs: 32
      speculative_config: {method: ngram}
    deployments:
      - name: Router
        num_replicas: 4
      - name: Scheduler
        autoscaling_config:  # replaces forerun's as a whole, so the policy must stand here too
          policy: {policy_function: "deployments.scaling:by_load"}
          min_replicas: 2
          max_replicas: 8
          target_ongoing_requests: 32
          downscale_delay_s: 60
