model: HuggingFaceTB/SmolLM2-1.7B-Instruct
host: 0.0.0.0
port: 8080
served-model-name: [main, alias]
max_model_len: 4K
tensor-parallel-size: 2
enable-prefix-caching: false
trust-remote-code: true
rope-scaling: '{"rope_type": "yarn", "factor": 4.0}'
ngram-prompt-lookup-max: 8
speculative-config:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  num_speculative_tokens: 5
