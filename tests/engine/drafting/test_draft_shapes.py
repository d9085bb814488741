"""A draft model whose shape differs from the target's, from the flags to the answer."""

import pytest

from engine.config import Config, SpeculativeConfig
from engine.errors import StartupError
from engine.local import LocalEngine
from engine.protocol import Request, Sampling, Stopping
from engine.resolve import resolve
from engine.worker.startup import start_worker
from test_support.eagle import write_tiny_head
from test_support.engine import Answer, accepted, drafted
from test_support.models import tiny_tokenizer, write_tiny_model
from test_support.quantized import quantize_checkpoint

REQUEST = Request("r", tuple(range(40, 60)), Sampling(temperature=1.0, seed=1), Stopping(24, ignore_eos=True))


def outputs(target, **speculation):
    config = Config(str(target), max_num_seqs=1, speculative_config=SpeculativeConfig(**speculation))
    return LocalEngine(start_worker(resolve(config), threads=1)).run([REQUEST])["r"]


@pytest.mark.parametrize(("target_rows", "draft_rows"), [(152_064, 151_936), (151_936, 152_064)])
def test_quantized_models_padded_to_different_sizes_never_sample_the_padding(tmp_path, target_rows, draft_rows):
    target, draft = (
        quantize_checkpoint(
            write_tiny_model(tmp_path / name, "qwen2", dtype="float16", vocab_size=rows), "gptq", 4, 32
        )[0]
        for name, rows in (("target", target_rows), ("draft", draft_rows))
    )
    speculated = outputs(target, method="draft_model", model=str(draft), num_speculative_tokens=3, adaptive=False)
    assert drafted(speculated) > 0
    assert Answer.of(speculated) == Answer.of(outputs(target, method="none"))
    assert max(Answer.of(speculated).tokens) < tiny_tokenizer().get_vocab_size()


@pytest.mark.parametrize(("context", "drafts"), [(16, False), (30, True)])
def test_a_draft_rests_beyond_its_context(folder, tmp_path, context, drafts):
    draft = write_tiny_model(tmp_path / "draft", "mistral", max_position_embeddings=context, sliding_window=4)
    speculated = outputs(folder, method="draft_model", model=str(draft), num_speculative_tokens=3, adaptive=False)
    assert (drafted(speculated) > 0) == drafts
    assert Answer.of(speculated) == Answer.of(outputs(folder, method="none"))


@pytest.mark.parametrize("tied", [False, True])
def test_a_twin_with_a_smaller_head_is_right_at_just_the_tokens_that_it_scores(tmp_path, tied):
    target = write_tiny_model(tmp_path, tie_word_embeddings=tied)
    twin = {"method": "draft_model", "model": str(target), "quantization": "none", "adaptive": False}
    speculated = outputs(target, **twin, num_speculative_tokens=1, draft_vocab_size=256)
    assert Answer.of(speculated) == Answer.of(outputs(target, method="none"))
    steps = [output for output in speculated if output.drafted_by]
    assert [output.accepted for output in steps] == [output.tokens[0] < 256 for output in steps]
    assert 0 < accepted(steps) < drafted(steps)


def test_a_smaller_head_needs_a_draft_model_that_has_so_many_tokens(folder, tmp_path):
    head = write_tiny_head(tmp_path, folder, eagle_aux_hidden_state_layer_ids=[0, 1])
    for model, message in (None, "set `model`"), (str(head), "not an EAGLE-3 head"), (str(folder), r"has \d+ tokens"):
        with pytest.raises(StartupError, match=f"draft_vocab_size.*{message}"):
            outputs(folder, model=model, draft_vocab_size=100_000)
