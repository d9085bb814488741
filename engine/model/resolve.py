"""From a `Config` to a `Plan`, with every start-up check that needs no weights."""

import logging
from collections.abc import Mapping
from importlib import metadata
from typing import Any

from engine.config import Config, SpeculativeConfig
from engine.errors import StartupError
from engine.model import generation
from engine.model.cache import count_blocks
from engine.model.eagle_spec import EagleSpec, read_eagle
from engine.model.files import ModelFiles
from engine.model.rope import SCALING_KEYS
from engine.model.shard import Shard
from engine.model.spec import model_spec, read_settings
from engine.plan import ModelSpec, Plan
from engine.text.tokenizer import load_tokenizer

logger = logging.getLogger("forerun")


def resolve(config: Config) -> Plan:
    check_environment()
    _check_speculation(config.speculative_config)
    files = ModelFiles.locate(config.model, config.revision, config.download_dir)
    settings = read_settings(files, _overrides(config))
    target = model_spec(files, settings, config.dtype, config.max_model_len, config.quantization)
    max_model_len = _max_model_len(config, target)
    own = files.read_json(generation.FILE) or {}
    chosen = generation.chosen_generation_config(config.generation_config, own)

    tokenizer = load_tokenizer(config)
    vocabulary = tokenizer.get_vocab()
    _check_embedding(target, vocabulary)
    declared_eos = (source.get("eos_token_id") for source in (settings, own, chosen))
    eagle = _eagle(config, target)
    plan = Plan(
        config=config,
        target=target,
        draft=None if eagle else _draft(config, vocabulary, max_model_len),
        max_model_len=max_model_len,
        eos_ids=generation.eos_ids(len(vocabulary), tokenizer.eos_token_id, *declared_eos),
        sampling_defaults=generation.sampling_defaults(chosen),
        eagle=eagle,
    )
    _check_ranks(plan)
    for shard in Shard(0, config.tensor_parallel_size).peers:
        count_blocks(plan, None, shard)  # refuses a cache that the flags make too small
    return plan


def _overrides(config: Config) -> Mapping[str, Any]:
    overrides = config.hf_overrides or {}
    if config.rope_scaling is None:
        return overrides
    if any(key in overrides for key in SCALING_KEYS):
        raise StartupError("--rope-scaling and --hf-overrides both set the RoPE scaling; drop one.")
    return {**overrides, "rope_scaling": config.rope_scaling}


def check_environment() -> None:
    try:
        version = metadata.version("kernels")
    except metadata.PackageNotFoundError:
        return
    raise StartupError(
        f"The unrelated package kernels {version} is installed, and collides with forerun's own `kernels`; "
        "run `pip uninstall kernels` and reinstall forerun with a transformers below 5.25, which does not pull it in."
    )


def _check_speculation(speculation: SpeculativeConfig) -> None:
    method, model = speculation.method, speculation.model
    if method in ("draft_model", "eagle3") and model is None:
        raise StartupError(f"The speculative method {method} needs a model to draft with; set `model`.")
    if method not in ("auto", "draft_model", "eagle3") and model is not None:
        raise StartupError(f"The speculative method {method} uses no draft model, yet `model` is {model!r}.")
    if speculation.prompt_lookup_min > speculation.prompt_lookup_max:
        raise StartupError(
            f"prompt_lookup_min ({speculation.prompt_lookup_min}) is above "
            f"prompt_lookup_max ({speculation.prompt_lookup_max})."
        )
    if speculation.quantization in ("int8", "int4") and method in ("none", "ngram", "suffix"):
        raise StartupError(
            f"The speculative quantization {speculation.quantization} has nothing to round under the method {method}."
        )
    if speculation.max_model_len is not None and method in ("ngram", "suffix"):
        raise StartupError(f"The speculative max_model_len limits a draft model, and the method {method} has none.")
    usual = SpeculativeConfig.prompt_lookup_min, SpeculativeConfig.prompt_lookup_max
    lookup = speculation.prompt_lookup_min, speculation.prompt_lookup_max
    if method in ("draft_model", "self", "eagle3") and lookup != usual:
        raise StartupError(
            f"The speculative method {method} does no lookup; drop prompt_lookup_min and _max, or use auto."
        )


def _max_model_len(config: Config, target: ModelSpec) -> int:
    length = config.max_model_len or target.max_positions
    if length > target.max_positions:
        raise StartupError(f"--max-model-len {length} is beyond the {target.max_positions} tokens of {target.source}.")
    return length


def _check_embedding(spec: ModelSpec, vocabulary: Mapping[str, int]) -> None:
    size = max(vocabulary.values()) + 1
    if size > spec.vocab:
        raise StartupError(f"The tokenizer has {size} tokens, but {spec.source} embeds only {spec.vocab}.")


def _eagle(config: Config, target: ModelSpec) -> EagleSpec | None:
    method, name = config.speculative_config.method, config.speculative_config.model
    if name is None:
        return None
    eagle = read_eagle(ModelFiles.locate(name, None, config.download_dir), target)
    if method == "eagle3" and eagle is None:
        raise StartupError(f"The speculative method is eagle3, but {name} is no EAGLE-3 head.")
    if method == "draft_model" and eagle is not None:
        raise StartupError(f"The speculative method is draft_model, but {name} is an EAGLE-3 head; use eagle3.")
    return eagle


def _draft(config: Config, vocabulary: Mapping[str, int], max_model_len: int) -> ModelSpec | None:
    """--revision, --tokenizer, --quantization, --rope-scaling and --hf-overrides describe the target alone."""
    name = config.speculative_config.model
    if name is None:
        return None
    files = ModelFiles.locate(name, None, config.download_dir)
    length = min(max_model_len, config.speculative_config.max_model_len or max_model_len)
    draft = model_spec(files, read_settings(files, {}), config.dtype, length)
    if load_tokenizer(Config(model=files.source, download_dir=config.download_dir)).get_vocab() != vocabulary:
        raise StartupError(f"The draft model {name} has another tokenizer than {config.model}, so it cannot draft.")
    _check_embedding(draft, vocabulary)
    return draft


def _check_ranks(plan: Plan) -> None:
    ranks, asked = plan.config.tensor_parallel_size, plan.config.speculative_config.draft_tensor_parallel_size
    if asked not in (None, 1, ranks):
        raise StartupError(f"draft_tensor_parallel_size must be 1 or --tensor-parallel-size ({ranks}), not {asked}.")
    if plan.eagle and plan.draft_ranks > 1:
        raise StartupError("An EAGLE-3 head runs on one rank; drop draft_tensor_parallel_size.")
    if not (plan.draft or plan.eagle) and asked not in (None, ranks):
        if plan.config.speculative_config.method in ("auto", "self"):
            raise StartupError("The self draft reads the target's KV on every rank; drop draft_tensor_parallel_size.")
        logger.info("draft_tensor_parallel_size changes nothing without a draft model.")
    for spec, count in (plan.target, ranks), (plan.draft, plan.draft_ranks):
        if spec and count > spec.heads:
            raise StartupError(f"{spec.source} has {spec.heads} attention heads, too few for {count} ranks.")
