"""From a `Config` to a `Plan`, with every start-up check that needs no weights."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from engine.checkpoint import generation
from engine.checkpoint.config_json import check_embedding, model_spec, read_settings
from engine.checkpoint.files import ModelFiles
from engine.checkpoint.rope import SCALING_KEYS
from engine.checkpoint.spec import ModelSpec
from engine.config import Config
from engine.drafting.planning import check_speculation, plan_draft
from engine.errors import StartupError
from engine.model.cache import asked_blocks, count_blocks, within
from engine.model.shard import Shard, check_heads
from engine.plan import Plan
from engine.text.chat_format import check_chat_settings
from engine.text.tokenizer import load_tokenizer
from engine.tokenizer_spec import TokenizerSpec


def resolve(config: Config) -> Plan:
    check_speculation(config.speculative_config)
    files = ModelFiles.locate(config.model, config.revision, config.download_dir)
    settings = read_settings(files, _overrides(config))
    target = model_spec(files, settings, config.dtype, config.max_model_len, config.quantization)
    target = replace(target, fp8_cache=config.kv_cache_dtype.startswith("fp8"))
    if not target.fp8_cache and config.kv_cache_dtype not in ("auto", target.dtype):
        raise StartupError(
            f"--kv-cache-dtype is {config.kv_cache_dtype}, but the model runs in {target.dtype}, and only an fp8 cache "
            "can differ from it; drop the flag, or set --dtype to match."
        )
    max_model_len = _max_model_len(config, target)
    own = generation.own_generation_config(files)
    chosen = generation.chosen_generation_config(config.generation_config, own)
    sampling, max_new_tokens = generation.request_defaults(chosen, config.override_generation_config or {})

    tokenizer = load_tokenizer(config, files)
    vocabulary = tokenizer.get_vocab()
    check_embedding(target, vocabulary)
    check_heads(target, config.tensor_parallel_size)
    declared_eos = (source.get("eos_token_id") for source in (settings, own, chosen))
    plan = Plan(
        config=config,
        target=target,
        tokenizer=TokenizerSpec.of(tokenizer),
        max_model_len=max_model_len,
        eos_ids=generation.eos_ids(len(vocabulary), tokenizer.eos_token_id, *declared_eos),
        sampling_defaults=sampling,
        max_new_tokens=max_new_tokens,
    )
    check_chat_settings(config, plan.tokenizer)
    if (draft := plan_draft(plan)) and draft.model:
        draft = replace(draft, model=replace(draft.model, fp8_cache=target.fp8_cache))
    plan = replace(plan, draft=draft)
    for shard in Shard(0, config.tensor_parallel_size).peers:
        if asked := asked_blocks(plan, shard):
            plan = within(plan, asked[0])
        count_blocks(plan, None, shard)  # refuses a cache that the flags make too small
    return plan


def _overrides(config: Config) -> Mapping[str, Any]:
    overrides = config.hf_overrides or {}
    if config.rope_scaling is None:
        return overrides
    if any(key in overrides for key in SCALING_KEYS):
        raise StartupError("--rope-scaling and --hf-overrides both set the RoPE scaling; drop one.")
    return {**overrides, "rope_scaling": config.rope_scaling}


def _max_model_len(config: Config, target: ModelSpec) -> int:
    length = config.max_model_len or target.max_positions
    if length > target.max_positions:
        raise StartupError(f"--max-model-len {length} is beyond the {target.max_positions} tokens of {target.source}.")
    return length
