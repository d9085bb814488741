"""From a checkpoint's config.json to a `ModelSpec`."""

import difflib
from collections.abc import Mapping
from typing import Any, cast, get_args

import transformers

from engine.checkpoint.families import FAMILIES, Family
from engine.checkpoint.files import CONFIG, ModelFiles, one_line
from engine.checkpoint.quantized import parse_quantization
from engine.checkpoint.rope import ROPE_KEYS, read_rope, rope_parameters
from engine.checkpoint.spec import DType, ModelSpec
from engine.errors import StartupError

Settings = Mapping[str, Any]

_SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
    "max_position_embeddings",
    "sliding_window",
)
_FAMILY_KEYS = (
    *_SIZES,
    *("rms_norm_eps", "tie_word_embeddings", "attention_bias", "mlp_bias", "use_sliding_window", "max_window_layers"),
)
_NULLABLE = ("sliding_window", "num_key_value_heads")  # for these, null does not mean the family's default
_FULL, _SLIDING = "full_attention", "sliding_attention"


def read_settings(files: ModelFiles, overrides: Settings) -> dict[str, Any]:
    """config.json with the overrides applied, in its newest spelling."""
    stored = files.read_json(CONFIG)
    if stored is None:
        raise files.missing(CONFIG)
    merged = {**stored, **overrides}
    if overrides:
        known = {*stored, *_defaults(_family(files.source, merged)), *ROPE_KEYS, "head_dim", "torch_dtype"}
        if key := next((key for key in overrides if key not in known), None):
            hint = "".join(f"; the nearest is {near!r}" for near in difflib.get_close_matches(key, known, n=1))
            raise StartupError(f"--hf-overrides names {key!r}, which is no key of the model's config.json{hint}.")
    settings = {key: value for key, value in merged.items() if key not in (*ROPE_KEYS, "torch_dtype")}
    dtypes = (source.get(key) for source in (overrides, stored) for key in ("dtype", "torch_dtype"))
    settings["dtype"] = next(filter(None, dtypes), "float32")
    settings["rope_parameters"] = rope_parameters(stored, overrides)
    return settings


def model_spec(
    files: ModelFiles, settings: Settings, dtype: str, max_model_len: int | None = None, quantization: str | None = None
) -> ModelSpec:
    """The last three are the flags' values."""
    source = files.source
    family = _family(source, settings)
    _check_supported(source, settings, family)
    model = _with_defaults(source, settings, family)
    rope = read_rope(settings["rope_parameters"], model.head_dim, model.max_position_embeddings, max_model_len)
    attention_bias = getattr(model, "attention_bias", False)
    return ModelSpec(
        source=source,
        revision=files.revision,
        dtype=_dtype(source, settings["dtype"] if dtype == "auto" else dtype),
        layers=model.num_hidden_layers,
        hidden=model.hidden_size,
        intermediate=model.intermediate_size,
        heads=model.num_attention_heads,
        kv_heads=model.num_key_value_heads,
        head_dim=model.head_dim,
        vocab=model.vocab_size,
        max_positions=rope.max_positions,
        rms_eps=model.rms_norm_eps,
        rope_frequencies=rope.frequencies,
        rope_scale=rope.scale,
        tied_embeddings=model.tie_word_embeddings,
        attention_bias=attention_bias or family.qkv_bias,
        output_bias=attention_bias,
        mlp_bias=getattr(model, "mlp_bias", False),
        head_norms=family.head_norms,
        fused=family.fused,
        windows=_windows(source, settings, model, rope.max_positions),
        quantization=parse_quantization(dict(settings), quantization),
    )


def check_embedding(spec: ModelSpec, vocabulary: Mapping[str, int]) -> None:
    size = max(vocabulary.values()) + 1
    if size > spec.vocab:
        raise StartupError(f"The tokenizer has {size} tokens, but {spec.source} embeds only {spec.vocab}.")


def _family(source: str, settings: Settings) -> Family:
    kind, architectures = settings.get("model_type"), settings.get("architectures")
    for architecture, family in FAMILIES.items():
        if architectures == [architecture] or (not architectures and kind == family.model_type):
            return family
    raise StartupError(
        f"{source} has the architecture {architectures or kind}, and only {', '.join(FAMILIES)} are supported."
    )


def _defaults(family: Family) -> Settings:
    return transformers.AutoConfig.for_model(family.model_type).to_dict()


def _check_supported(source: str, settings: Settings, family: Family) -> None:
    fixed: dict[str, object] = {"hidden_act": "silu", "partial_rotary_factor": 1}
    if "sliding_window" not in _defaults(family):
        fixed["sliding_window"] = None
    for key, supported in fixed.items():
        value = settings["rope_parameters"].get(key, settings.get(key))
        if value not in (supported, None):
            raise StartupError(f"{source} sets {key} to {value!r}, which is not supported.")


def _with_defaults(source: str, settings: Settings, family: Family) -> Any:
    """transformers knows which keys a family reads, what a missing one means, and each one's type."""
    for key in _SIZES:
        size = settings.get(key)
        if size is not None and (type(size) is not int or size < 1):
            raise StartupError(f"{key} of {source} must be a positive integer, not {size!r}.")
    read = {*_defaults(family), "head_dim"}.intersection(_FAMILY_KEYS, settings)
    given = {key: settings[key] for key in read if settings[key] is not None or key in _NULLABLE}
    no_ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))  # the defaults may lie past the vocabulary
    try:
        model: Any = transformers.AutoConfig.for_model(family.model_type, **given, **no_ids)
    except Exception as error:  # its validators' errors share no narrower base
        raise StartupError(f"The configuration of {source} is not valid ({one_line(error)}).") from error
    model.head_dim = getattr(model, "head_dim", model.hidden_size // model.num_attention_heads)
    if model.num_attention_heads % model.num_key_value_heads:
        raise StartupError(f"num_attention_heads of {source} must be a multiple of num_key_value_heads.")
    if model.head_dim % 2:
        raise StartupError(f"head_dim of {source} must be even, not {model.head_dim}.")
    return model


def _windows(source: str, settings: Settings, model: Any, max_positions: int) -> tuple[int, ...]:
    window, layers = getattr(model, "sliding_window", None), model.num_hidden_layers
    if window is None or window >= max_positions:
        return ()
    kinds = settings.get("layer_types") or getattr(model, "layer_types", None) or [_SLIDING] * layers
    if not isinstance(kinds, list) or len(kinds) != layers or any(kind not in (_FULL, _SLIDING) for kind in kinds):
        raise StartupError(f"layer_types of {source} must give {_FULL} or {_SLIDING} for each of {layers} layers.")
    return tuple(window if kind == _SLIDING else 0 for kind in kinds)


def _dtype(source: str, name: object) -> DType:
    name = {"half": "float16", "float": "float32"}.get(str(name), name)
    if name not in get_args(DType):
        raise StartupError(f"{source} has the dtype {name!r}; set --dtype to one of {', '.join(get_args(DType))}.")
    return cast(DType, name)
