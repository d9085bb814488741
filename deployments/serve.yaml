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
    args:  # the flags of `forerun serve`, with underscores: docs/flags.md
      model: HuggingFaceTB/SmolLM2-135M-Instruct
