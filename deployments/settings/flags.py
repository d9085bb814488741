"""The flags that work. The parser, the builder's keys and docs/flags.md come from these and from `verdicts`."""

from dataclasses import MISSING, dataclass, field, fields
from typing import Any, Literal, NamedTuple, get_args, get_origin

from engine.config import Config, SpeculativeConfig
from engine.drafting.registry import METHODS


@dataclass(frozen=True)
class Launch:
    """What only `forerun serve` decides. Under `serve run` these are Serve's to set."""

    host: str = field(default="127.0.0.1", metadata={"help": "The address to listen on."})
    port: int = field(default=8000, metadata={"help": "The port to listen on.", "minimum": 1, "maximum": 65535})
    address: str | None = field(
        default=None, metadata={"help": "Join this Ray cluster, or `RAY_ADDRESS`, instead of starting a private one."}
    )
    uvicorn_log_level: Literal["trace", "debug", "info", "warning", "error", "critical"] | None = field(
        default=None, metadata={"help": "Show the HTTP layer's log from this level up. `info` is an access log."}
    )
    disable_uvicorn_access_log: bool = field(default=False, metadata={"help": "Leave the access log out of that."})
    ssl_certfile: str | None = field(default=None, metadata={"help": "Serve HTTPS with this chain of certificates."})
    ssl_keyfile: str | None = field(default=None, metadata={"help": "Its private key, if that file lacks it."})
    ssl_cert_reqs: int = field(
        default=0,
        metadata={
            "help": "A client's certificate is 0: not asked for, 1: optional, 2: required.",
            "minimum": 0,
            "maximum": 2,
        },
    )
    ssl_ca_certs: str | None = field(
        default=None, metadata={"help": "The authorities that sign clients' certificates."}
    )
    ssl_ciphers: str | None = field(default=None, metadata={"help": "The ciphers of TLS 1.2, as OpenSSL lists them."})

    @property
    def url(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'https' if self.ssl_certfile else 'http'}://{host}:{self.port}"


class Flag(NamedTuple):
    name: str  # with underscores
    help: str
    type: Any = str
    default: Any = None
    minimum: float | None = None
    maximum: float | None = None
    accepted: tuple[str, ...] | None = None  # of a flag that is not acted on, the only values that are not refused

    @property
    def is_refused(self) -> bool:
        """A switch for something that is missing may still be turned off."""
        return self.accepted in ((), ("false",))

    @property
    def is_object(self) -> bool:
        return self.type in (dict[str, Any] | None, SpeculativeConfig)

    @property
    def choices(self) -> tuple[str, ...]:
        literals = [part for part in (self.type, *get_args(self.type)) if get_origin(part) is Literal]
        return get_args(literals[0]) if literals else ()

    @property
    def shown_default(self) -> str:
        """Empty where the help has to say what the default is."""
        return str(self.default).lower() if isinstance(self.default, str | int | float) else ""


def spell(name: str) -> str:
    """A flag's name as it is typed on a command line."""
    return "--" + name.replace("_", "-")


def _flags_of(settings: type) -> tuple[Flag, ...]:
    return tuple(
        Flag(each.name, type=each.type, default=None if each.default is MISSING else each.default, **each.metadata)
        for each in fields(settings)
    )


ENGINE = _flags_of(Config)
SPECULATIVE_KEYS = tuple(
    flag._replace(type=Literal[METHODS]) if flag.name == "method" else flag for flag in _flags_of(SpeculativeConfig)
)
LAUNCH = _flags_of(Launch)
CONFIG_FILE = Flag("config", "A YAML file of flags. Those given beside it win.")

# Each flag that stands for a key of `speculative_config`.
SHORTHAND_KEYS = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
    "speculative_model": "model",
    "num_speculative_tokens": "num_speculative_tokens",
    "ngram_prompt_lookup_min": "prompt_lookup_min",
    "ngram_prompt_lookup_max": "prompt_lookup_max",
    "speculative_disable_by_batch_size": "disable_by_batch_size",
    "speculative_draft_tensor_parallel_size": "draft_tensor_parallel_size",
}
SHORTHANDS = tuple(
    Flag(name, f"The same as `{key}` in `--speculative-config`.") for name, key in SHORTHAND_KEYS.items()
)

OPPOSITES = {"enable_log_requests": "disable_log_requests"}
_OPPOSITES = tuple(Flag(name, f"The opposite of `{spell(other)}`.", bool) for name, other in OPPOSITES.items())

ALIASES = {
    "quantization": "-q",
    "speculative_config": "-sc",
    "tensor_parallel_size": "-tp",
    "data_parallel_size": "-dp",
    "gpu_memory_utilization": "--device-memory-utilization",
    "pipeline_parallel_size": "-pp",
    "enable_expert_parallel": "-ep",
    "compilation_config": "-cc",
    "optimization_level": "-O",
    "attention_config": "-ac",
    "diffusion_config": "-dc",
    "api_server_count": "-asc",
    "nnodes": "-n",
    "node_rank": "-r",
    "decode_context_parallel_size": "-dcp",
    "prefill_context_parallel_size": "-pcp",
    "data_parallel_rank": "-dpn",
    "data_parallel_start_rank": "-dpr",
    "data_parallel_size_local": "-dpl",
    "data_parallel_address": "-dpa",
    "data_parallel_rpc_port": "-dpp",
    "data_parallel_backend": "-dpb",
    "data_parallel_hybrid_lb": "-dph",
    "data_parallel_external_lb": "-dpe",
    "data_parallel_multi_port_external_lb": "-dpm",
}
SIZES = frozenset({"max_model_len", "max_num_batched_tokens", "kv_cache_memory_bytes"})
JSON_LISTS = frozenset({"allowed_origins", "allowed_methods", "allowed_headers"})

GROUPS = (
    ("Model and engine", (*ENGINE, *_OPPOSITES, CONFIG_FILE)),
    ("Only for forerun serve", LAUNCH),
    ("Shorthands for speculation", SHORTHANDS),
)
WORKING = tuple(flag for _, group in GROUPS for flag in group)
