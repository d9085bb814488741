import pytest

from engine.config import Config
from engine.resolve import resolve
from test_support.api import ScriptedBackend, serve
from test_support.models import write_tiny_model


@pytest.fixture(scope="session")
def api_plan(tmp_path_factory):
    folder = write_tiny_model(tmp_path_factory.mktemp("api"), max_position_embeddings=2048)
    (folder / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.7, "top_k": 20}')
    return resolve(Config(str(folder), served_model_name=("tiny", "alias"), kernels="reference"))


@pytest.fixture(scope="session")
def scripted_server(api_plan):
    with serve(api_plan, ScriptedBackend()) as served:
        yield served


@pytest.fixture
def api(scripted_server):
    scripted_server.backend.reset()
    return scripted_server
