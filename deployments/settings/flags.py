"""Every flag that forerun knows. The parser, the builder's keys and docs/flags.md all come from these tables."""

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

    @property
    def url(self) -> str:
        return f"http://[{self.host}]:{self.port}" if ":" in self.host else f"http://{self.host}:{self.port}"


class Flag(NamedTuple):
    name: str  # with underscores
    help: str
    type: Any = str
    default: Any = None
    minimum: float | None = None
    maximum: float | None = None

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

# Each older flag, and the key of `speculative_config` that it stands for.
OLDER_KEYS = {
    "speculative_model": "model",
    "num_speculative_tokens": "num_speculative_tokens",
    "ngram_prompt_lookup_min": "prompt_lookup_min",
    "ngram_prompt_lookup_max": "prompt_lookup_max",
    "speculative_disable_by_batch_size": "disable_by_batch_size",
    "speculative_draft_tensor_parallel_size": "draft_tensor_parallel_size",
}
OLDER = tuple(Flag(name, f"The same as `{key}` in `--speculative-config`.") for name, key in OLDER_KEYS.items())

# The help is the reason why the flag changes nothing.
INERT = (
    Flag("trust_remote_code", "No remote code is ever run.", bool),
    Flag("enable_chunked_prefill", "Prompts are always chunked, which changes no answer.", bool),
    Flag("use_v2_block_manager", "There is one way to manage blocks.", bool),
    Flag("distributed_executor_backend", "Workers are always Ray actors."),
    Flag("disable_custom_all_reduce", "Sums across ranks are always added in rank order.", bool),
    Flag("compilation_config", "The model never goes through torch.compile."),
    Flag("max_seq_len_to_capture", "One CUDA graph serves contexts of every length.", int),
    Flag("num_scheduler_steps", "The scheduler always keeps two steps in flight.", int),
    Flag("spec_decoding_acceptance_method", "Acceptance is always exact."),
    Flag("guided_decoding_backend", "llguidance matches every grammar, and xgrammar reads GBNF."),
    Flag("enable_auto_tool_choice", "Tool calls are always on.", bool),
)

STAGES = Flag("pipeline_parallel_size", "Stages of a pipeline.", int)

SHORT = {"tensor_parallel_size": "-tp", "data_parallel_size": "-dp", "pipeline_parallel_size": "-pp"}
SIZES = frozenset({"max_model_len", "max_num_batched_tokens", "kv_cache_memory_bytes"})

GROUPS = (
    ("Model and engine", (*ENGINE, CONFIG_FILE)),
    ("Only for forerun serve", LAUNCH),
    ("Older speculation flags", OLDER),
    ("Accepted, and change nothing", INERT),
    ("Accepted only as 1", (STAGES,)),
)
ALL = tuple(flag for _, group in GROUPS for flag in group)
