"""A real engine whose tokenizer marks spaces and falls back to bytes, as Mistral's and Phi-3's do."""

import json

import pytest
from transformers import AutoTokenizer

from engine.config import Config, SpeculativeConfig
from engine.local import LocalEngine
from engine.resolve import resolve
from engine.worker.startup import start_worker
from test_support.api import EngineBackend, chunks_of, serve
from test_support.models import write_tiny_model
from test_support.sentencepiece import sentencepiece

TEMPLATE = "{{ bos_token }}{% for message in messages %}[INST] {{ message.content }} [/INST]{% endfor %}"
TEXT = " the  é日 😁𠮷\n the"  # the last two characters have no piece, only bytes


@pytest.fixture(scope="module", params=["mistral", "phi3"])
def folder(request, tmp_path_factory):
    tokenizer = sentencepiece(legacy=request.param == "phi3")
    folder = write_tiny_model(tmp_path_factory.mktemp("pieces"), request.param, vocab_size=len(tokenizer) + 3)
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": False, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | tokenizer.special_tokens_map))
    return folder


@pytest.fixture(scope="module")
def live(folder):
    speculation = SpeculativeConfig(method="ngram", adaptive=False, num_speculative_tokens=3)
    plan = resolve(Config(str(folder), speculative_config=speculation, num_gpu_blocks_override=64))
    with EngineBackend(LocalEngine(start_worker(plan, threads=1))) as backend, serve(plan, backend) as served:
        yield served


@pytest.fixture(scope="module")
def stock(folder):
    return AutoTokenizer.from_pretrained(folder)


def completed(live, prompt="the", **fields):
    """The whole choice, after checking that the stream gives the same text."""
    (choice,) = live.complete(prompt, return_token_ids=True, **fields).json()["choices"]
    chunks = chunks_of(live.complete(prompt, stream=True, **fields))
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == choice["text"]
    return choice


def test_a_completion_continues_its_prompt_as_the_tokenizer_decodes_both(live, stock):
    bias = dict.fromkeys(stock.convert_tokens_to_ids(["▁the", "▁", "▁▁", "é", "日", "<0x0A>"]), 30)
    spaced = {stock.convert_tokens_to_ids("▁the"): 100}
    choices = [completed(live, seed=1, temperature=2, logit_bias=each, max_tokens=30) for each in (bias, spaced)]
    for choice in choices:
        assert choice["prompt_token_ids"] == stock.encode("the")
        whole = stock.decode(choice["prompt_token_ids"] + choice["token_ids"], skip_special_tokens=True)
        assert "the" + choice["text"] == whole
    assert choices[1]["text"].startswith(" the the")


@pytest.mark.parametrize("drafts", [0, 3])
def test_characters_made_of_byte_tokens_stream_whole(live, drafts):
    fields = {"guided_choice": [TEXT], "num_speculative_tokens": drafts, "seed": 1, "logprobs": True}
    choices = [chunk["choices"][0] for chunk in chunks_of(live.chat(stream=True, **fields))]
    assert "".join(choice["delta"].get("content", "") for choice in choices) == TEXT
    entries = [entry for choice in choices[1:] for entry in choice["logprobs"]["content"]]
    assert b"".join(bytes(entry["bytes"]) for entry in entries) == TEXT.encode()
    assert live.chat(**fields).json()["choices"][0]["message"]["content"] == TEXT


def test_bytes_that_make_no_character_stream_as_they_read_whole(live):
    assert "\ufffd" in completed(live, seed=2, temperature=2, max_tokens=40, ignore_eos=True)["text"]


def test_a_stop_string_may_begin_with_a_pieces_space(live, stock):
    fields = {"seed": 4, "temperature": 2, "logit_bias": dict.fromkeys(stock.convert_tokens_to_ids(["▁the", "é"]), 30)}
    text = completed(live, max_tokens=30, **fields)["text"]
    assert completed(live, max_tokens=30, stop=" theé", **fields)["text"] == text[: text.index(" theé")]


def test_a_chat_prompt_is_the_tokenizers_own_and_a_users_tags_stay_text(live, stock):
    def tokens(content):
        return live.http.post("/tokenize", json={"messages": [{"role": "user", "content": content}]}).json()["tokens"]

    assert tokens(TEXT) == stock.apply_chat_template([{"role": "user", "content": TEXT}], return_dict=False)
    assert stock.eos_token_id not in tokens("the </s>")
