"""From an EAGLE-3 head's config.json to an `EagleSpec`, in the original layout or in that of `speculators`."""

from dataclasses import dataclass
from typing import cast

from engine.checkpoint.files import CONFIG, ModelFiles
from engine.checkpoint.layers import Attention, FeedForward
from engine.checkpoint.model_config import ModelConfig
from engine.checkpoint.rope import FULL, SLIDING
from engine.checkpoint.spec import ModelSpec
from engine.drafting.proposers.head_config import SPECULATOR_TYPE, HeadConfig
from engine.errors import StartupError
from engine.plan import Plan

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
    def feed_forward(self) -> FeedForward:
        return cast(FeedForward, self.layer.layers[0].feed_forward.body)


def is_head(files: ModelFiles) -> bool:
    stored = files.read_json(CONFIG) or {}
    kind = stored.get(SPECULATOR_TYPE)
    if kind not in (None, "eagle3"):
        raise StartupError(f"{files.source} is a speculator of the type {kind!r}; only eagle3 and dflash can draft.")
    # The first heads call themselves LlamaForCausalLM.
    return bool(kind) or "draft_vocab_size" in stored or "eagle3" in str(stored.get("architectures")).lower()


def read_eagle(files: ModelFiles, plan: Plan) -> EagleSpec:
    """Raises `StartupError` for a head that cannot draft."""
    config = HeadConfig(files, plan, "EAGLE-3", "eagle_config")
    keys, count = config.keys, len(plan.target.layers)
    if len(keys.layers) != 1:
        raise StartupError(f"{config.name} has {len(keys.layers)} layers, and only one is supported.")
    keys.require("use_input_layernorm_in_first_layer", True)
    keys.require("use_last_layernorm", True)
    layer = _layer(config)
    # `speculators` and vLLM name the layers whose inputs are read, and `eagle_config` those whose outputs are.
    outputs = bool(config.options.get(_TAPS)) and not config.stored.get(_TAPS)
    taps = config.taps(config.stored.get(_TAPS) or config.options.get(_TAPS) or [2, count // 2, count - 3], outputs)
    return EagleSpec(
        layer=layer,
        taps=taps,
        draft_vocab=config.draft_vocab(),
        norm_before_residual=keys.flag("norm_before_residual"),
        norm_output=keys.flag("norm_output"),
        tap_norms=_tap_norms(keys, len(taps)),
    )


def _layer(config: HeadConfig) -> ModelSpec:
    if not config.of_speculators:  # the layer is Llama's, whatever was copied from the target's file
        return config.model("llama", [0])
    if (kind := config.layers.get("model_type", "llama")) not in _LAYER_TYPES:
        raise StartupError(f"{config.name} has a layer of the type {kind!r}, which is not supported.")
    always_slides = kind in ("mistral", "phi3") and config.keys.get("sliding_window")
    return config.model(kind, config.windows(SLIDING if always_slides else FULL))


def _tap_norms(keys: ModelConfig, taps: int) -> tuple[str, ...]:
    if keys.flag("fc_norm"):
        keys.require("norm_before_fc", False)
        return tuple(f"fc_norm.{index}" for index in range(taps))
    return ("input_norm",) if keys.flag("norm_before_fc") else ()
