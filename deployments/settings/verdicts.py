"""The flags of vLLM's `serve` that forerun does not act on, each with the values that ask for what it does anyway.

Those values change nothing, and any other is refused. One sentence gives the reason for both.
"""

from typing import Any

from deployments.settings import flags
from deployments.settings.flags import Flag


def _row(
    reason: str, *, on: str = "", off: str = "", either: str = "", anything: str = "", never: str = "", **only: str
) -> tuple[Flag, ...]:
    """The switches that may be `on`, `off` or `either`, and the flags that take `anything` or are `never` accepted.

    `only` gives a flag's accepted values, which for a JSON object are its members as `key=value`.
    """
    return (
        *(Flag(name, reason, bool, accepted=("true",)) for name in on.split()),
        *(Flag(name, reason, bool) for name in either.split()),
        *(Flag(name, reason) for name in anything.split()),
        *(
            Flag(name, reason, dict[str, Any] | None if "=" in values else str, accepted=tuple(values.split()))
            for name, values in only.items()
        ),
        *(Flag(name, reason, bool, accepted=("false",)) for name in off.split()),
        *(Flag(name, reason, accepted=()) for name in never.split()),
    )


# `--help` lists these.
COMMON = (
    *_row("No remote code is ever run.", either="trust_remote_code", anything="code_revision"),
    *_row("Only the language model is ever loaded.", either="language_model_only"),
    *_row("Prompts are always chunked, which changes no answer.", either="enable_chunked_prefill"),
    *_row("There is one way to manage blocks.", either="use_v2_block_manager"),
    *_row("Workers are always Ray actors.", anything="distributed_executor_backend", data_parallel_backend="ray mp"),
    *_row("Sums across ranks are always added in rank order.", either="disable_custom_all_reduce"),
    *_row("The model never goes through torch.compile.", anything="compilation_config", optimization_level="0 1 2 3"),
    *_row("One CUDA graph serves contexts of every length.", anything="max_seq_len_to_capture"),
    *_row("The scheduler always keeps two steps in flight.", on="async_scheduling", anything="num_scheduler_steps"),
    *_row("Acceptance is always exact.", anything="spec_decoding_acceptance_method"),
    *_row(
        "llguidance matches every grammar, and xgrammar reads GBNF.",
        anything="guided_decoding_backend",
        structured_outputs_config="backend=auto backend=guidance backend=xgrammar",
    ),
    *_row("Tool calls are always on.", either="enable_auto_tool_choice"),
    *_row("There are no pipelines: a replica has one stage.", pipeline_parallel_size="1"),
    *_row("Ranks always divide the width of each expert.", either="enable_expert_parallel"),
    *_row("Usage always counts the cached tokens.", on="enable_prompt_tokens_details"),
    *_row(
        "The tokenizer and the configuration are always read from Hugging Face's files.",
        tokenizer_mode="auto hf",
        config_format="auto hf",
    ),
)

_MODELS = (
    *_row(
        "There are no embedding, scoring or diffusion models.",
        runner="auto generate",
        convert="auto none",
        off="enable_flash_late_interaction",
        never="pooler_config diffusion_config",
    ),
    *_row(
        "There is no input of images, audio or video.",
        limit_mm_per_prompt="image=0 video=0 audio=0",
        mm_processor_cache_gb="0",
        mm_ipc_gpu_memory_gb="0",
        either="skip_mm_profiling disable_chunked_mm_input",
        off="enable_mm_embeds mm_encoder_only interleave_mm_strings mm_device_do_normalize trust_request_mm_kwargs "
        "enable_shm_tensor_arena",
        never="allowed_local_media_path allowed_media_domains media_io_kwargs mm_processor_kwargs "
        "mm_processor_cache_type mm_processor_device mm_hasher_algorithm mm_shm_cache_max_object_size_mb "
        "mm_encoder_tp_mode mm_encoder_attn_backend mm_encoder_attn_dtype mm_encoder_fp8_scale_path "
        "mm_encoder_fp8_scale_save_path mm_encoder_fp8_scale_save_margin mm_tensor_ipc video_pruning_rate "
        "video_pruning_method ec_transfer_config ec_manager_config",
    ),
    *_row(
        "There are no LoRA adapters.",
        off="enable_lora enable_tower_connector_lora fully_sharded_loras specialize_active_lora "
        "enable_mixed_moe_lora_format enable_moe_shared_loras",
        never="lora_modules max_loras max_lora_rank lora_dtype max_cpu_loras lora_target_modules default_mm_loras "
        "max_lora_cls_labels",
    ),
    *_row(
        "There are no Mamba, KDA, sparse-attention, hyper-connection or Engram layers.",
        off="enable_mamba_cache_stochastic_rounding use_replayssm enable_hc_sp",
        never="mamba_backend mamba_ssu_algorithm mamba_cache_philox_rounds replayssm_buffer_len kda_prefill_backend "
        "kda_decode_backend sparse_indexer_topk_backend engram_config",
    ),
    *_row(
        "Recurrent states are always float32, and the prefix cache places their snapshots by itself.",
        mamba_cache_dtype="auto float32",
        mamba_ssm_cache_dtype="auto float32",
        mamba_cache_mode="align",
        either="enable_mamba_shared_prefix_checkpoint",
        never="mamba_block_size prefix_cache_retention_interval",
    ),
    *_row(
        "No class, plugin or middleware of your own is loaded.",
        model_impl="auto",
        worker_cls="auto",
        never="model_class_overrides logits_processors io_processor_plugin tool_parser_plugin reasoning_parser_plugin "
        "worker_extension_cls scheduler_cls middleware additional_config",
    ),
    *_row(
        "There is one loader of weights, and it has no settings.",
        either="use_tqdm_on_load",
        never="safetensors_load_strategy safetensors_prefetch_num_threads safetensors_prefetch_block_size "
        "model_loader_extra_config ignore_patterns pt_load_map_location max_parallel_loading_workers",
    ),
    *_row(
        "Files cannot be mixed, beyond `--revision`, `--tokenizer` and `--hf-overrides`.",
        never="hf_config_path tokenizer_revision",
    ),
    *_row("The hub's token comes only from `HF_TOKEN` or a saved login.", never="hf_token"),
    *_row(
        "Quantization has no settings but `--quantization` and `--kv-cache-dtype`.",
        either="allow_deprecated_quantization",
        never="quantization_config kv_cache_dtype_skip_layers",
    ),
    *_row("A model's sliding window always applies.", off="disable_sliding_window"),
)

_ENGINE = (
    *_row(
        "There is no choice of kernels but `--kernels`, and no tuning of them.",
        attention_backend="auto",
        moe_backend="auto",
        linear_backend="auto",
        performance_mode="balanced",
        on="disable_cascade_attn",
        off="enable_flashinfer_autotune use_fp64_gumbel enable_batch_sharded_sampling enable_cumem_allocator",
        never="attention_config kernel_config ir_op_priority gdn_prefill_backend",
    ),
    *_row("The sizes of CUDA graphs cannot be set.", never="cudagraph_capture_sizes max_cudagraph_capture_size"),
    *_row(
        "Every layer keeps the KV of the whole context, in blocks that one hash names.",
        on="disable_hybrid_kv_cache_manager",
        off="kv_sharing_fast_prefill swa_bounded_replay",
        never="prefix_caching_hash_algo prefix_match_unit",
    ),
    *_row(
        "There is no offloading of weights or of the KV cache.",
        cpu_offload_gb="0",
        offload_backend="auto",
        offload_group_size="0",
        never="cpu_offload_params offload_num_in_group offload_prefetch_step offload_params kv_offloading_size "
        "kv_offloading_backend",
    ),
    *_row(
        "There is no transfer of KV between servers, and no disaggregated serving.",
        off="tokens_only enable_scale_out",
        never="kv_transfer_config kv_events_config",
    ),
    *_row(
        "There is no sleep mode, and nothing for training beside serving.",
        off="enable_sleep_mode sleep_mode_offload_cudagraph enable_nccl_comm_suspend enable_return_routed_experts "
        "return_sampling_mask enable_trace_replay",
        never="sleep_preserve_parameter_names weight_transfer_config aux_output_config",
    ),
    *_row("Requests always go by their priority, and then by their age.", scheduling_policy="fcfs priority"),
    *_row(
        "The scheduler has no limits but `--max-num-seqs`, `--max-waiting-requests` and `--max-num-batched-tokens`.",
        long_prefill_token_threshold="0",
        watermark="0",
        prefill_schedule_interval="1",
        off="long_prefill_token_threshold_adaptive scheduler_reserve_full_isl",
        never="max_num_scheduled_tokens max_num_active_seqs max_num_queued_reqs max_num_queued_tokens",
    ),
    *_row("There is no watermarking of text.", never="watermark_config"),
)

_CLUSTER = (
    *_row(
        "There is no context parallelism.",
        decode_context_parallel_size="1",
        prefill_context_parallel_size="1",
        off="dcp_q_replicate",
        never="dcp_comm_backend dcp_kv_cache_interleave_size cp_kv_cache_interleave_size",
    ),
    *_row(
        "There is no placing or balancing of whole experts, and no overlap of two batches.",
        ubatch_size="0",
        off="enable_ep_weight_filter enable_eplb enable_elastic_ep enable_dbo",
        never="all2all_backend eplb_config expert_placement_strategy elastic_ep_max_dp_size "
        "dbo_decode_token_threshold dbo_prefill_token_threshold",
    ),
    *_row(
        "Nodes are not started one by one: start Ray on each, and give `--address`.",
        nnodes="1",
        node_rank="0",
        off="headless data_parallel_hybrid_lb data_parallel_external_lb data_parallel_multi_port_external_lb",
        never="master_addr master_port data_parallel_rank data_parallel_start_rank data_parallel_size_local "
        "data_parallel_address data_parallel_rpc_port data_parallel_supervisor_port dp_supervisor_probe_interval_s "
        "dp_supervisor_probe_timeout_s dp_supervisor_probe_failure_threshold",
    ),
    *_row(
        "Replicas never wait for each other.",
        either="disable_nccl_for_dp_synchronization",
        never="dp_sync_interval",
    ),
    *_row(
        "Ranks cannot be pinned, except by `CUDA_VISIBLE_DEVICES` or `taskset`.",
        off="numa_bind",
        never="device_ids numa_bind_nodes numa_bind_cpus",
    ),
    *_row(
        "Failover is always on, and has no setting but `--step-timeout`.",
        on="enable_fault_tolerance",
        never="fault_tolerance_config distributed_timeout_seconds cpu_distributed_timeout_seconds",
    ),
    *_row("Open requests always get 600 s to finish after SIGTERM.", shutdown_timeout="600"),
    *_row("There is one router, unless Serve's config file asks for more.", api_server_count="1"),
)

_API = (
    *_row("There is only HTTP over TCP.", off="grpc", never="grpc_port uds"),
    *_row("Certificates are read once, at start-up.", off="enable_ssl_refresh"),
    *_row(
        "The HTTP server's limits and threads cannot be set.",
        never="h11_max_incomplete_event_size h11_max_header_count renderer_num_workers",
    ),
    *_row(
        "`/docs` is always served, with a viewer from a CDN, and `/tokenizer_info` never.",
        off="disable_fastapi_docs enable_offline_docs enable_tokenizer_info_endpoint",
    ),
    *_row("`X-Request-Id` and `/load` are always on.", on="enable_request_id_headers enable_server_load_tracking"),
    *_row("A prompt is text or token ids, and needs the tokenizer.", off="skip_tokenizer_init enable_prompt_embeds"),
    *_row(
        "The server's chat template always renders the assistant's turn, from contents as strings.",
        chat_template_content_format="auto string",
        response_role="assistant",
        off="trust_request_chat_template",
    ),
    *_row(
        'Calls are always held to their tools, and `tool_choice: "none"` hides the tools.',
        tool_strict_level="auto function",
        on="exclude_tools_when_tool_choice_none",
    ),
    *_row("There are no hosted tools.", never="tool_server"),
    *_row(
        "Thinking has no settings but `--reasoning-parser` and `--default-chat-template-kwargs`.",
        anthropic_disabled_thinking_effort="auto",
        never="reasoning_config",
    ),
    *_row("There is no API of Cohere's.", off="cohere_is_reasoning_model", never="cohere_format"),
    *_row(
        "Logprobs are always raw, name tokens by their text, and have at most 20 alternatives.",
        max_logprobs="20",
        logprobs_mode="raw_logprobs",
        off="return_tokens_as_token_ids",
    ),
    *_row(
        "A stream has a chunk for each step, no keep-alive comments, and usage only on request.",
        stream_interval="1",
        sse_keep_alive_interval="0",
        off="enable_force_include_usage",
    ),
    *_row(
        "A reply always sums up its speculation, and has no timings and no `system_fingerprint`.",
        per_request_spec_decode_metrics="summary",
        fingerprint_mode="none",
        off="enable_per_request_metrics",
        never="fingerprint_value",
    ),
    *_row(
        "The log has one level and one format, and never holds an answer.",
        log_level="info",
        off="enable_log_outputs enable_log_deltas log_error_stack enable_logging_iteration_details "
        "aggregate_engine_logging",
        never="logging_config log_config_file disable_access_log_for_endpoints",
    ),
    *_row(
        "There are no optional metrics, detailed traces or profilers.",
        off="kv_cache_metrics cudagraph_metrics enable_mfu_metrics enable_layerwise_nvtx_tracing jit_monitor_verbose "
        "ray_workers_use_nsight",
        never="show_hidden_metrics_for_version kv_cache_metrics_sample custom_histogram_buckets "
        "collect_detailed_traces jit_monitor_mode profiler_config",
    ),
    *_row("Of vLLM's environment variables only `VLLM_API_KEY` is read.", off="fail_on_environ_validation"),
)

UNUSED = (*COMMON, *_MODELS, *_ENGINE, *_CLUSTER, *_API)
ALL = {flag.name: flag for flag in (*flags.WORKING, *UNUSED)}
