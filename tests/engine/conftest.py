import pytest
from transformers import TokenizersBackend

from engine.config import Config
from engine.model.cache import KVCache
from engine.model.decoder import Decoder
from engine.model.shard import WHOLE
from engine.model.weights import load_weights
from engine.resolve import resolve
from forerun_kernels.select import load_kernels
from test_support.models import tiny_tokenizer, write_tiny_model
from test_support.sentencepiece import sentencepiece


@pytest.fixture
def folder(tmp_path):
    """A tiny model that the test may damage."""
    return write_tiny_model(tmp_path / "model")


@pytest.fixture(params=["reference", "cpu"])
def kernels(request):
    return load_kernels(request.param, threads=1)


@pytest.fixture
def load_decoder():
    def load(model, kernels=None, *, blocks=64, bits=None, group=None, taps=(), **settings):
        kernels = kernels or load_kernels("reference")
        config = Config(model=str(model), **settings)
        plan, shard = resolve(config), group.shard if group else WHOLE
        weights = load_weights(plan.target, config, kernels, bits, shard)
        cache = KVCache(plan.target, kernels, blocks, config.block_size, shard)
        return Decoder(plan.target, weights, cache, kernels, plan.max_model_len, group, taps)

    return load


@pytest.fixture(scope="session", params=["byte-level", "sentencepiece", "legacy sentencepiece"])
def any_tokenizer(request):
    if request.param == "byte-level":
        return TokenizersBackend(tokenizer_object=tiny_tokenizer(), eos_token="<|im_end|>")
    return sentencepiece(legacy=request.param.startswith("legacy"))
