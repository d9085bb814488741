from dataclasses import replace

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


# It thinks and calls as Qwen3 does, and shows all that it is given.
AGENT_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}{{ reasoning_effort }}"
    "{% for message in messages %}{{ message.role }}{{ message.tool_call_id }}:"
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}"
    "{% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %};{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


@pytest.fixture(scope="session")
def agent_server(api_plan):
    plan = replace(api_plan, tokenizer=replace(api_plan.tokenizer, chat_template=AGENT_TEMPLATE))
    with serve(plan, ScriptedBackend()) as served:
        yield served


@pytest.fixture
def agent(agent_server):
    agent_server.backend.reset()
    return agent_server
