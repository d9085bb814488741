"""The one typed configuration. A field is a flag, with dashes for underscores."""

from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

T = TypeVar("T")
KernelsName = Literal["auto", "cpu", "triton", "reference"]


def _setting(default: T, help: str, minimum: float | None = None, maximum: float | None = None) -> T:
    return field(default=default, metadata={"help": help, "minimum": minimum, "maximum": maximum})


@dataclass(frozen=True)
class SpeculativeConfig:
    method: str = _setting("auto", "Where drafts come from. `auto` combines every source at hand.")
    model: str | None = _setting(
        None, "A draft model with the target's tokenizer, or a head for the target: a hub name or a folder."
    )
    draft_tensor_parallel_size: int | None = _setting(
        None, "Ranks that run the draft model: 1, or as many as run the target, which is the default.", 1
    )
    num_speculative_tokens: int = _setting(64, "The deepest draft. A high ceiling costs nothing.", 0)
    adaptive: bool = _setting(True, "If false, draft up to the ceiling whatever it costs.")
    prompt_lookup_min: int = _setting(1, "The shortest match that lookup drafts from.", 1)
    prompt_lookup_max: int = _setting(32, "Lookup treats longer matches as this long.", 1)
    disable_by_batch_size: int | None = _setting(None, "Draft nothing while more requests than this run.", 1)
    max_model_len: int | None = _setting(None, "The draft model rests in contexts longer than this.", 1)
    quantization: Literal["auto", "none", "int8", "int4"] = _setting(
        "auto", "What the draft is rounded to at load. `auto` is int8 for a draft model and int4 for `self`."
    )
    draft_vocab_size: int | None = _setting(
        None, "A draft model scores only this many tokens, those with the lowest ids, to make its passes cheaper.", 256
    )
    tree_rows: int | None = _setting(
        None,
        "Most tokens in one request's draft, siblings included. 0 drafts chains, the default if not `adaptive`.",
        0,
    )

    @property
    def branches(self) -> bool:
        return self.adaptive if self.tree_rows is None else self.tree_rows > 0


@dataclass(frozen=True)
class Config:
    model: str = field(metadata={"help": "The model to serve: a hub name or a folder."})
    tokenizer: str | None = _setting(None, "Take the tokenizer from this hub name or folder instead.")
    revision: str | None = _setting(None, "The model's branch, tag or commit on the hub. A folder has none.")
    download_dir: str | None = _setting(None, "Where downloads are kept. Default: the Hugging Face cache.")
    dtype: Literal["auto", "bfloat16", "float16", "half", "float32", "float"] = _setting(
        "auto", "The type of the weights. `auto` is the checkpoint's."
    )
    kv_cache_dtype: Literal["auto", "bfloat16", "float16", "fp8", "fp8_e4m3"] = _setting(
        "auto", "The KV cache's type: that of `--dtype`, or for `fp8` and `fp8_e4m3` a byte of E4M3 for each value."
    )
    quantization: str | None = _setting(
        None,
        "`int8` or `int4` rounds an unquantized model at load. A quantized one tells its own format, and this must "
        "agree with it: `awq`, `compressed-tensors`, `fp8`, `gptq` or `mxfp4`.",
    )
    load_format: Literal["auto", "safetensors", "dummy"] = _setting(
        "auto", "`safetensors` is the same as `auto`. `dummy` makes random weights, for benchmarks."
    )
    max_model_len: int | None = _setting(
        None,
        "Most tokens of prompt and answer. `auto` or -1, the default: the model's, or as many as fit in memory.",
        2,
    )
    rope_scaling: dict[str, Any] | None = _setting(
        None, "JSON that replaces the model's RoPE scaling: `yarn`, `longrope`, `llama3` or `linear`."
    )
    hf_overrides: dict[str, Any] | None = _setting(None, "JSON that overrides keys of the model's config.json.")
    chat_template: str | None = _setting(None, "A Jinja chat template, or a file that holds one.")
    default_chat_template_kwargs: dict[str, Any] | None = _setting(
        None, "JSON with variables for the chat template. A request's own win."
    )
    tool_call_parser: str | None = _setting(None, "The format of tool calls. Default: what the chat template shows.")
    reasoning_parser: str | None = _setting(None, "The format of thinking. Default: what the chat template shows.")
    generation_config: str = _setting(
        "auto", "Sampling defaults: `auto` (the model's), `vllm` (neutral), or a folder with generation_config.json."
    )
    override_generation_config: dict[str, Any] | None = _setting(
        None, "JSON that overrides those defaults, such as `temperature` or `max_new_tokens`."
    )
    seed: int | None = _setting(None, "Seeds the seeds that unseeded requests are given.")

    served_model_name: tuple[str, ...] = _setting((), "The names that requests may use. Default: the model's.")
    api_key: tuple[str, ...] = _setting(  # held as digests, so that no log or dashboard can show a key
        (), "Bearer tokens, of which requests must carry one. Default: `FORERUN_API_KEY` or `VLLM_API_KEY`, if set."
    )
    allowed_origins: tuple[str, ...] = _setting(
        (), 'The origins whose pages may use the server, as a JSON list: `["*"]` is all. Default: none.'
    )
    allowed_methods: tuple[str, ...] = _setting(("*",), "The methods that they may use, likewise. Default: all.")
    allowed_headers: tuple[str, ...] = _setting(("*",), "The headers that they may send, likewise. Default: all.")
    allow_credentials: bool = _setting(False, "Let them send cookies too. An API key does not need this.")
    root_path: str | None = _setting(None, "The path under which a reverse proxy shows the server.")
    disable_log_requests: bool = _setting(False, "Do not log a line for each request that ends.")
    max_log_len: int = _setting(0, "How many of the prompt's token ids that line shows.", 0)
    disable_log_stats: bool = _setting(False, "Do not log a summary of the traffic every ten seconds.")

    max_num_seqs: int = _setting(64, "Most requests that run at once.", 1)
    max_waiting_requests: int = _setting(1024, "Most requests a replica holds beyond those. More get a 429.", 0)
    max_num_batched_tokens: int = _setting(2048, "Most rows in one step.", 1)
    enable_prefix_caching: bool = _setting(True, "Reuse the KV of prompts' common beginnings.")
    block_size: int = _setting(16, "Tokens in a block of the KV cache.", 1)

    tensor_parallel_size: int = _setting(1, "Ranks in a replica. Each holds a shard of the model.", 1)
    data_parallel_size: int = _setting(1, "Replicas. With `--max-replicas`, the fewest.", 1)
    max_replicas: int | None = _setting(None, "Add replicas under load, up to this many.", 1)

    gpu_memory_utilization: float = _setting(
        0.9, "The share of a GPU's memory to use. The KV cache gets what the rest leaves of it.", 0.01, 1
    )
    kv_cache_memory_bytes: int | None = _setting(None, "The KV cache's size. Default: from the free memory.", 1)
    num_gpu_blocks_override: int | None = _setting(None, "The KV cache's size in blocks, on any device.", 1)

    speculative_config: SpeculativeConfig = field(
        default=SpeculativeConfig(), metadata={"help": "JSON that sets up speculation."}
    )

    kernels: KernelsName = _setting(
        "auto", "The back end. `auto` is `triton` on a GPU and `cpu` without one. `reference` is slow, for tests."
    )
    enforce_eager: bool = _setting(False, "On a GPU, launch each kernel by itself instead of replaying CUDA graphs.")
    step_timeout: float = _setting(120.0, "Seconds after which a step counts as hung.", 1)
    otlp_traces_endpoint: str | None = _setting(None, "Send a span for each request to this OpenTelemetry collector.")
    metrics_prefix: str = _setting("forerun", "What metric names start with, before a colon.")

    @property
    def most_replicas(self) -> int:
        return self.max_replicas or self.data_parallel_size
