"""From an EAGLE-3 head's config.json to an `EagleSpec`, in the original layout or in that of `speculators`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

from engine.checkpoint.config_json import join_settings, model_spec
from engine.checkpoint.files import ModelFiles
from engine.checkpoint.layers import Attention, FeedForward
from engine.checkpoint.spec import ModelSpec
from engine.errors import StartupError

_TAPS = "eagle_aux_hidden_state_layer_ids"
_LAYER_TYPES = "llama", "mistral", "phi3", "qwen2", "qwen3"


@dataclass(frozen=True)
class EagleSpec:
    layer: ModelSpec  # the head's one layer, in the target's dtype and with the target's vocabulary
    taps: tuple[int, ...]  # the target's layers whose inputs it reads
    draft_vocab: int
    norm_before_residual: bool
    norm_output: bool  # the state that it hands to its next pass has been through the final norm
    tap_norms: tuple[str, ...]  # the names of norms that share the tapped states equally among them

    @property
    def attention(self) -> Attention:
        return cast(Attention, self.layer.mixers[0])

    @property
    def intermediate(self) -> int:
        return cast(FeedForward, self.layer.layers[0].feed_forward.body).width


def read_eagle(files: ModelFiles, target: ModelSpec) -> EagleSpec:
    """Raises `StartupError` for a head that cannot draft."""
    stored = files.read_json("config.json") or {}
    settings = stored.get("transformer_layer_config", stored)
    options = stored.get("eagle_config") or {}
    if not isinstance(settings, dict) or not isinstance(options, dict):
        raise StartupError(f"transformer_layer_config and eagle_config of {files.source} must be JSON objects.")
    if settings is stored:  # in the original layout the layer is Llama's, whatever was copied from the target's file
        settings = {**stored, "model_type": "llama", "sliding_window": None}
    layer = _layer(files, settings, target)
    _check_fit(layer, stored, target)
    if options.get("use_aux_hidden_state") is False:
        raise StartupError(f"{files.source} sets use_aux_hidden_state to false, which is not supported.")
    draft_vocab = stored.get("draft_vocab_size") or layer.vocab
    if type(draft_vocab) is not int or not 0 < draft_vocab <= target.vocab:
        raise StartupError(f"draft_vocab_size of {files.source} must be 1 to {target.vocab}, not {draft_vocab!r}.")
    taps = _taps(files.source, stored, options, target)
    return EagleSpec(
        layer=layer,
        taps=taps,
        draft_vocab=draft_vocab,
        norm_before_residual=bool(stored.get("norm_before_residual")),
        norm_output=bool(stored.get("norm_output")),
        tap_norms=_tap_norms(stored, len(taps)),
    )


def is_head(files: ModelFiles) -> bool:
    stored = files.read_json("config.json") or {}
    kind = stored.get("speculators_model_type")
    if kind not in (None, "eagle3"):
        raise StartupError(f"{files.source} is a speculator of the type {kind!r}, and only eagle3 is supported.")
    # The first heads call themselves LlamaForCausalLM.
    return bool(kind) or "draft_vocab_size" in stored or "eagle3" in str(stored.get("architectures")).lower()


def _layer(files: ModelFiles, settings: Mapping[str, Any], target: ModelSpec) -> ModelSpec:
    if (kind := settings.get("model_type", "llama")) not in _LAYER_TYPES:
        raise StartupError(f"The EAGLE-3 head {files.source} has a layer of the type {kind!r}, which is not supported.")
    plain = {**settings, "model_type": kind, "architectures": None}
    return model_spec(files, join_settings(files.source, plain, {}), target.dtype)


def _check_fit(layer: ModelSpec, stored: Mapping[str, Any], target: ModelSpec) -> None:
    if len(layer.layers) != 1:
        raise StartupError(
            f"The EAGLE-3 head {layer.source} has {len(layer.layers)} layers, and only one is supported."
        )
    if layer.quantization:
        raise StartupError(f"The EAGLE-3 head {layer.source} is quantized, which is not supported.")
    expected = stored.get("target_hidden_size") or layer.hidden, layer.vocab
    if expected != (target.hidden, target.vocab):
        raise StartupError(
            f"The EAGLE-3 head {layer.source} is for a model with hidden_size {expected[0]} and vocab_size "
            f"{expected[1]}, but {target.source} has {target.hidden} and {target.vocab}."
        )


def _taps(source: str, stored: Mapping[str, Any], options: Mapping[str, Any], target: ModelSpec) -> tuple[int, ...]:
    """`speculators` names the layers whose inputs are read, and `eagle_config` those whose outputs are."""
    count = len(target.layers)
    first = 1 if options.get(_TAPS) and not stored.get(_TAPS) else 0
    named = stored.get(_TAPS) or options.get(_TAPS) or [2, count // 2, count - 3]
    if not isinstance(named, list) or not all(type(n) is int and 0 <= n + first < count for n in named):
        raise StartupError(
            f"The EAGLE-3 head {source} reads the layers {named!r}, but {target.source} has {count} layers."
        )
    return tuple(first + n for n in named)


def _tap_norms(stored: Mapping[str, Any], taps: int) -> tuple[str, ...]:
    if stored.get("fc_norm"):
        return tuple(f"fc_norm.{index}" for index in range(taps))
    return ("input_norm",) if stored.get("norm_before_fc") else ()
