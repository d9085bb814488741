"""The config.json of a head that is published apart from its target, checked against that target."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from engine.checkpoint.config_json import join_settings, model_spec
from engine.checkpoint.files import CONFIG, ModelFiles
from engine.checkpoint.layers import Attention, Layer, Rope
from engine.checkpoint.model_config import ModelConfig
from engine.checkpoint.rope import FULL, SLIDING, read_rope, rope_parameters
from engine.checkpoint.spec import ModelSpec
from engine.errors import StartupError
from engine.plan import Plan

SPECULATOR_TYPE = "speculators_model_type"
_LAYERS = "transformer_layer_config"


class HeadConfig:
    """`speculators` nests the layers' keys, and the authors the head's own, under `options`. `keys` has them all."""

    def __init__(self, files: ModelFiles, plan: Plan, kind: str, options: str) -> None:
        self._files, self._plan, self._target = files, plan, plan.target
        self.name = f"The {kind} head {files.source}"
        self.stored = stored = files.read_json(CONFIG) or {}
        self.layers, self.options = stored.get(_LAYERS, stored), stored.get(options) or {}
        if not isinstance(self.layers, dict) or not isinstance(self.options, dict):
            raise StartupError(f"{_LAYERS} and {options} of {files.source} must be JSON objects.")
        if plan.config.speculative_config.draft_tensor_parallel_size not in (None, 1):
            raise StartupError(f"{self.name} runs on one rank; drop draft_tensor_parallel_size.")
        self.of_speculators = self.layers is not stored
        values = {
            key: value
            for place in (self.layers, stored, self.options)
            for key, value in place.items()
            if value is not None
        }
        self.keys = ModelConfig(files.source, files.revision, self._target.dtype, None, None, values, {})
        self.keys.require("use_aux_hidden_state", True)

    def model(self, model_type: str, windows: Sequence[int]) -> ModelSpec:
        """The head's layers, in the target's dtype. Only their tensors' names are those of a whole model."""
        source, target = self._files.source, self._target
        plain = {"model_type": model_type, "architectures": None, "sliding_window": None, "layer_types": None}
        settings = join_settings(source, self.layers | plain, {})
        # A head has one rotation. Where it has copied two from its target, `speculators` trains with the sliding one.
        stored_ropes = self.layers.get("rope_parameters") or {}
        turning = settings["rope_parameters"][SLIDING if SLIDING in stored_ropes else FULL]
        # These families refuse to turn only a part of each head, so theirs is read plain and replaced below.
        settings["rope_parameters"] = dict.fromkeys((FULL, SLIDING), rope_parameters({}))
        spec = model_spec(self._files, settings, target.dtype)
        if spec.quantization:
            raise StartupError(f"{self.name} is quantized, which is not supported; use the unquantized head.")
        expected = self.keys.size("target_hidden_size", spec.hidden), spec.vocab
        if expected != (target.hidden, target.vocab):
            raise StartupError(
                f"{self.name} is for a model with hidden_size {expected[0]} and vocab_size {expected[1]}, "
                f"but {target.source} has {target.hidden} and {target.vocab}."
            )
        head_dim = cast(Attention, spec.mixers[0]).head_dim
        rope = read_rope(turning, head_dim, spec.max_positions, self._plan.max_model_len)
        layers = tuple(_attending(layer, rope, window) for layer, window in zip(spec.layers, windows, strict=True))
        return replace(spec, layers=layers, may_be_pickled=True)

    def windows(self, usual: str = FULL, key: str = "sliding_window") -> list[int]:
        """For each layer, the positions that a row sees, where 0 is all."""
        kinds = self.keys.by_layer("layer_types", (FULL, SLIDING), (usual for _ in self.keys.layers))
        return [self.keys.size(key) if kind == SLIDING else 0 for kind in kinds]

    def taps(self, named: object, outputs: bool) -> tuple[int, ...]:
        """The target's layers whose inputs are read, from a list of those or of the layers whose `outputs` are."""
        count = len(self._target.layers)
        if not isinstance(named, list) or not all(type(n) is int and 0 <= n < count - outputs for n in named):
            raise StartupError(
                f"{self.name} reads the {'outputs' if outputs else 'inputs'} of the layers {named!r}, but "
                f"{self._target.source} has {count} layers, of which it can read 0 to {count - outputs - 1}."
            )
        return tuple(n + outputs for n in named)

    def draft_vocab(self) -> int:
        return self.keys.size("draft_vocab_size", self._target.vocab, most=self._target.vocab)


def _attending(layer: Layer, rope: Rope, window: int) -> Layer:
    attention = cast(Attention, layer.mixer.body)
    return replace(layer, mixer=replace(layer.mixer, body=replace(attention, rope=rope, window=window)))
