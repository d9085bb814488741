"""From a DFlash head's config.json to a `DFlashSpec`, in the authors' layout or in that of `speculators`."""

from dataclasses import dataclass, replace
from typing import cast

from engine.checkpoint.files import CONFIG, ModelFiles
from engine.checkpoint.layers import Attention, FeedForward
from engine.checkpoint.rope import FULL, SLIDING
from engine.checkpoint.spec import ModelSpec
from engine.drafting.proposers.head_config import SPECULATOR_TYPE, HeadConfig
from engine.errors import StartupError
from engine.plan import Plan

LONGEST_BLOCK = 128
_OPTIONS = "dflash_config"
_OWN_MASK = "mask_embedding.pt"
_ARCHITECTURES = "DFlashDraftModel", "DFlashSpeculator", "DFlashQwen3ForCausalLM", "Qwen3ForCausalLM"
# DFlash 2, DSpark, Domino and others have the same tensors and some more, so they would load, and guess badly.
_OF_RELATIVES = "conv_kernel_size", "selector_rank", "markov_rank", "projector_type", "attention_value_scale"


@dataclass(frozen=True)
class DFlashSpec:
    model: ModelSpec  # in the target's dtype and with the target's vocabulary
    taps: tuple[int, ...]  # the target's layers whose inputs it reads
    draft_vocab: int
    block: int  # rows: the last committed token, and then masks
    mask_token: int
    first_guess: int  # the row that guesses the next token: 1 if each row guesses its own position, or else 0
    causal: tuple[bool, ...]  # by layer: whether a row is blind to the later rows of its block

    @property
    def attentions(self) -> list[Attention]:
        return cast(list[Attention], self.model.mixers)

    @property
    def feed_forward(self) -> FeedForward:
        return cast(FeedForward, self.model.layers[0].feed_forward.body)


def is_head(files: ModelFiles) -> bool:
    stored = files.read_json(CONFIG) or {}
    if kind := stored.get(SPECULATOR_TYPE):
        return kind == "dflash"
    return _OPTIONS in stored or "dflash" in str(stored.get("architectures")).lower()


def read_dflash(files: ModelFiles, plan: Plan) -> DFlashSpec:
    """Raises `StartupError` for a head that cannot draft."""
    config = HeadConfig(files, plan, "DFlash", _OPTIONS)
    keys = config.keys
    _refuse_relatives(config, files)
    window_key = "swa_window_size" if keys.get("swa_window_size") else "sliding_window"
    windows = config.windows(SLIDING if keys.flag("use_swa") else FULL, window_key)
    model = replace(
        config.model("qwen3", windows),  # whichever family `speculators` took the sizes from
        embedding_scale=keys.number("input_embedding_scale", _usual_embedding_scale(config, plan.target)),
        logit_scale=keys.number("output_multiplier", 1),
        logit_cap=keys.number("final_logit_softcapping") if keys.get("final_logit_softcapping") else 0.0,
    )
    first_guess = int(not keys.flag("sample_from_anchor"))
    return DFlashSpec(
        model=model,
        taps=_taps(config, plan.target),
        draft_vocab=config.draft_vocab(),
        block=keys.size("block_size", 8 if config.of_speculators else 16, first_guess + 1, LONGEST_BLOCK),
        mask_token=keys.size("mask_token_id", least=0, most=model.vocab - 1),
        first_guess=first_guess,
        causal=tuple(_is_causal(config, window) for window in windows),
    )


def _refuse_relatives(config: HeadConfig, files: ModelFiles) -> None:
    config.keys.require("architectures", *([name] for name in _ARCHITECTURES))
    for key in _OF_RELATIVES:
        config.keys.require(key, 0)
    config.keys.require("attention_sink_bias", False)
    config.keys.require("is_neox_style", True)
    if files.find(_OWN_MASK):
        raise StartupError(f"{config.name} has learnt its own mask, in {_OWN_MASK}, which is not supported.")


def _usual_embedding_scale(config: HeadConfig, target: ModelSpec) -> float:
    """`speculators` reads the target's table. The authors call its module, which scales in Gemma but not in Granite."""
    as_gemma = target.embedding_scale == target.hidden**0.5
    return target.embedding_scale if as_gemma and not config.of_speculators else 1.0


def _taps(config: HeadConfig, target: ModelSpec) -> tuple[int, ...]:
    """`speculators` names the layers whose inputs are read, and the authors those whose outputs are."""
    keys, count = config.keys, len(target.layers)
    if (trained_on := keys.size("num_target_layers", count)) != count:
        raise StartupError(f"{config.name} is for a model with {trained_on} layers, but {target.source} has {count}.")
    if config.of_speculators:
        return config.taps(keys.get("aux_hidden_state_layer_ids") or [2, count // 2, count - 3], outputs=False)
    # The first heads list none. They read one for each of their own layers, spread evenly.
    gaps = len(keys.layers) - 1
    spread = [round(1 + index * (count - 4) / gaps) for index in keys.layers] if gaps else [count // 2]
    return config.taps(keys.get("target_layer_ids") or spread, outputs=True)


def _is_causal(config: HeadConfig, window: int) -> bool:
    keys = config.keys
    if config.of_speculators:
        return window > 0 and not keys.flag("sliding_window_non_causal")
    return keys.flag("is_causal", keys.flag("causal", window > 0 and keys.get("layer_types") is not None))
