import pytest

from engine.config import Config
from engine.model.cache import KVCache
from engine.model.decoder import Decoder
from engine.model.resolve import resolve
from engine.model.shard import WHOLE
from engine.model.weights import load_weights
from kernels.select import load_kernels
from tests.support.models import write_tiny_model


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
