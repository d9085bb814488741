"""From a checkpoint's config.json to a `ModelSpec`."""

import difflib
from collections.abc import Mapping
from typing import Any, cast, get_args

import transformers

from engine.checkpoint.families import FAMILIES, Family
from engine.checkpoint.files import CONFIG, ModelFiles, one_line
from engine.checkpoint.formats import QUANTIZATION_KEYS, parse_quantization
from engine.checkpoint.model_config import ModelConfig
from engine.checkpoint.rope import FULL, ROPE_KEYS, SLIDING, rope_parameters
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
# transformers derives some defaults from these. Given the layers' number without their types, it would warn of those.
_BASIC_KEYS = (
    *(key for key in _SIZES if key != "num_hidden_layers"),
    *("rms_norm_eps", "tie_word_embeddings", "attention_bias", "mlp_bias", "use_sliding_window", "max_window_layers"),
)
_NULLABLE = ("sliding_window", "num_key_value_heads")  # for these, null does not mean the family's default
_DERIVED = ("layer_types", "no_rope_layers", "per_layer_config")  # from keys that only the family's file reads
_OF_THE_WHOLE = ("architectures", "dtype", "torch_dtype", *QUANTIZATION_KEYS, "eos_token_id", "tie_word_embeddings")


def read_settings(files: ModelFiles, overrides: Settings) -> dict[str, Any]:
    """The text model's part of config.json with the overrides applied, in its newest spelling."""
    if (whole := files.read_json(CONFIG)) is None:
        raise files.missing(CONFIG)
    stored = _text_model(whole, {key: whole[key] for key in _OF_THE_WHOLE if whole.get(key) is not None})
    overrides = _text_model(overrides, {key: overrides[key] for key in overrides.keys() - {"text_config"}})
    if overrides:
        defaults = _defaults(_family(files.source, {**stored, **overrides}))
        known = {*stored, *defaults, *ROPE_KEYS, "head_dim", "torch_dtype"}
        if key := next((key for key in overrides if key not in known), None):
            hint = "".join(f"; the nearest is {near!r}" for near in difflib.get_close_matches(key, known, n=1))
            raise StartupError(f"--hf-overrides names {key!r}, which is no key of the model's config.json{hint}.")
    return join_settings(files.source, stored, overrides)


def join_settings(source: str, stored: Settings, overrides: Settings) -> dict[str, Any]:
    merged = {**stored, **overrides}
    family = _family(source, merged)
    settings = {key: value for key, value in merged.items() if key not in (*ROPE_KEYS, "torch_dtype")}
    dtypes = (place.get(key) for place in (overrides, stored) for key in ("dtype", "torch_dtype"))
    settings["dtype"] = next(filter(None, dtypes), family.dtype)
    usual = {"rope_parameters": _defaults(family)["rope_parameters"]}
    settings["rope_parameters"] = {
        kind: rope_parameters(usual, stored, overrides, layer_type=kind) for kind in (FULL, SLIDING)
    }
    return settings


def model_spec(
    files: ModelFiles, settings: Settings, dtype: str, max_model_len: int | None = None, quantization: str | None = None
) -> ModelSpec:
    """The last three are the flags' values."""
    return _family(files.source, settings).read(model_config(files, settings, dtype, max_model_len, quantization))


def model_config(
    files: ModelFiles, settings: Settings, dtype: str, max_model_len: int | None = None, quantization: str | None = None
) -> ModelConfig:
    source, ropes = files.source, settings["rope_parameters"]
    family = _family(source, settings)
    values = _with_defaults(source, settings, family) | {
        "partial_rotary_factor": ropes[FULL].get("partial_rotary_factor")
    }
    dtype = _dtype(source, settings["dtype"] if dtype == "auto" else dtype)
    stored = parse_quantization(settings, quantization)
    return ModelConfig(source, files.revision, dtype, stored, max_model_len, values, ropes)


def check_embedding(spec: ModelSpec, vocabulary: Mapping[str, int]) -> None:
    size = max(vocabulary.values()) + 1
    if size > spec.vocab:
        raise StartupError(f"The tokenizer has {size} tokens, but {spec.source} embeds only {spec.vocab}.")


def _text_model(config: Settings, outer: Settings) -> Settings:
    """A checkpoint that also sees or hears keeps the text model's keys apart."""
    if (text := config.get("text_config")) is None:
        return config
    if not isinstance(text, Mapping):
        raise StartupError(f"text_config must be a JSON object, not {text!r}.")
    return {**text, **outer}


def _family(source: str, settings: Settings) -> Family:
    kind, architectures = settings.get("model_type"), settings.get("architectures")
    for architecture, family in FAMILIES.items():
        if architectures == [architecture] or (not architectures and kind == family.model_type):
            if family.model_type not in transformers.CONFIG_MAPPING:
                version = transformers.__version__
                raise StartupError(f"{source} is a {architecture}, which transformers {version} lacks; upgrade that.")
            return family
    raise StartupError(
        f"{source} has the architecture {architectures or kind}, and only {', '.join(FAMILIES)} are supported."
    )


def _defaults(family: Family, **given: Any) -> dict[str, Any]:
    return transformers.AutoConfig.for_model(family.model_type, **given).to_dict()


def _with_defaults(source: str, settings: Settings, family: Family) -> dict[str, Any]:
    """transformers knows which keys a family reads, what a missing one means, and each one's type."""
    for key in _SIZES:
        size = settings.get(key)
        if size is not None and (type(size) is not int or size < 1):
            raise StartupError(f"{key} of {source} must be a positive integer, not {size!r}.")
    read = {*_defaults(family), "head_dim"}
    if "sliding_window" not in read and (window := settings.get("sliding_window")):
        raise StartupError(f"{source} sets sliding_window to {window!r}, which is not supported.")
    given = {
        key: settings[key]
        for key in read.intersection(_BASIC_KEYS, settings)
        if settings[key] is not None or key in _NULLABLE
    }
    no_ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))  # the defaults may lie past the vocabulary
    try:
        values = _defaults(family, **given, **no_ids)
    except Exception as error:  # its validators' errors share no narrower base
        raise StartupError(f"The configuration of {source} is not valid ({one_line(error)}).") from error
    own = {key: value for key, value in settings.items() if value is not None and key not in _BASIC_KEYS}
    return {key: value for key, value in values.items() if key not in _DERIVED} | own


def _dtype(source: str, name: object) -> DType:
    name = {"half": "float16", "float": "float32"}.get(str(name), name)
    if name not in get_args(DType):
        raise StartupError(f"{source} has the dtype {name!r}; set --dtype to one of {', '.join(get_args(DType))}.")
    return cast(DType, name)
