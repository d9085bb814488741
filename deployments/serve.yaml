# serve run deployments/serve.yaml; also fit for `serve deploy` and for KubeRay's serveConfigV2.
http_options:
  host: 127.0.0.1  # Serve's own default is 0.0.0.0, which KubeRay needs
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
      model: HuggingFaceTB/SmolLM2-135M-Instruct
