from dataclasses import replace

import pytest

from engine.config import Config, SpeculativeConfig
from engine.errors import StartupError
from engine.model.cache import DEFAULT_CAP_BYTES, KVCache, block_bytes, count_blocks, shared_block_bytes
from engine.resolve import resolve
from forerun_kernels.select import load_kernels
from test_support.models import write_tiny_model

CONTEXT = 32  # blocks of 16 for the tiny model's 512 tokens


@pytest.fixture
def plan(folder):
    return resolve(Config(model=str(folder)))


def configured(plan, **settings):
    return replace(plan, config=replace(plan.config, **settings))


@pytest.mark.parametrize(("dtype", "fp8"), [("float32", False), ("bfloat16", False), ("bfloat16", True)])
def test_block_bytes_is_what_a_cache_allocates(plan, dtype, fp8):
    spec = replace(plan.target, dtype=dtype, fp8_cache=fp8)
    cache = KVCache(spec, load_kernels("reference"), blocks=3, block_size=5)
    assert sum(tensor.nbytes for layer in cache.layers for tensor in layer) == 3 * block_bytes(spec, 5)


def test_the_default_holds_every_sequence_up_to_a_cap(plan):
    assert count_blocks(configured(plan, max_num_seqs=3), None) == 3 * CONTEXT
    assert count_blocks(configured(plan, max_num_seqs=10**6), None) * block_bytes(plan.target, 16) == DEFAULT_CAP_BYTES


def test_one_context_may_exceed_the_cap(plan):
    assert count_blocks(replace(plan, max_model_len=16 * 10**6), None) == 10**6


def test_the_default_takes_half_the_free_memory_unless_one_context_needs_more(plan):
    each = block_bytes(plan.target, 16)
    assert count_blocks(plan, 200 * each) == 100
    assert count_blocks(plan, CONTEXT * each) == CONTEXT
    with pytest.raises(StartupError, match=r"free memory .* 512 tokens"):
        count_blocks(plan, CONTEXT * each - 1)


def test_flags_set_the_size(plan):
    by_bytes = configured(plan, kv_cache_memory_bytes=41 * block_bytes(plan.target, 16) - 1)
    assert count_blocks(by_bytes, None) == 40
    assert count_blocks(configured(by_bytes, num_gpu_blocks_override=33), None) == 33


def test_the_last_token_needs_no_slot(folder):
    resolve(Config(model=str(folder), max_model_len=33, num_gpu_blocks_override=2))
    with pytest.raises(StartupError, match=r"--num-gpu-blocks-override 2 .* 34 tokens needs 3"):
        resolve(Config(model=str(folder), max_model_len=34, num_gpu_blocks_override=2))


def test_a_draft_models_kv_counts_in_each_block(plan, tmp_path):
    draft = SpeculativeConfig(model=str(write_tiny_model(tmp_path / "draft", num_hidden_layers=1)))
    enough = CONTEXT * block_bytes(plan.target, 16) * 3 // 2
    config = replace(plan.config, speculative_config=draft, max_model_len=512)
    resolve(replace(config, kv_cache_memory_bytes=enough))
    with pytest.raises(StartupError, match=rf"--kv-cache-memory-bytes .* \({enough} bytes\)"):
        resolve(replace(config, kv_cache_memory_bytes=enough - 1))


@pytest.mark.parametrize("name", ["fp8", "fp8_e4m3"])
def test_fp8_halves_a_block_with_its_drafts_share_and_keeps_streams_from_other_replicas(plan, tmp_path, name):
    draft = SpeculativeConfig(model=str(write_tiny_model(tmp_path / "draft", num_hidden_layers=1)))
    config = replace(plan.config, dtype="bfloat16", speculative_config=draft)
    wide, narrow = resolve(config), resolve(replace(config, kv_cache_dtype=name))
    assert shared_block_bytes(wide) == 2 * shared_block_bytes(narrow)
    assert wide.model_fingerprint != narrow.model_fingerprint


def test_a_cache_of_16_bits_may_be_named_only_where_it_is_the_models_type(plan):
    config = replace(plan.config, dtype="half")
    assert resolve(replace(config, kv_cache_dtype="float16")).target == resolve(config).target
    with pytest.raises(StartupError, match="--kv-cache-dtype is bfloat16, but the model runs in float16"):
        resolve(replace(config, kv_cache_dtype="bfloat16"))
