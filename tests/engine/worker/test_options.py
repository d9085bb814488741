"""No sampling option is lost on a draft position."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from engine.grammar.spec import from_regex
from engine.protocol import ThinkingBudget
from test_support.engine import Answer, Rig, Scripted, accepted, drafted


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 0.5},
        {"presence_penalty": -2.0},
        {"frequency_penalty": -2.0},
        {"logit_bias": ((9, 7.0), (10, 6.0))},
        {"temperature": 0.9, "seed": 5},
        {"temperature": 2.0, "top_k": 4},
        {"temperature": 2.0, "top_p": 0.5},
        {"temperature": 2.0, "min_p": 0.2},
    ],
    ids=str,
)
def test_an_option_changes_the_answer_and_drafts_do_not(rig, options):
    answer = rig.same_with_drafts(rig.request(max_tokens=40, ignore_eos=True, **options))
    without_last = dict(list(options.items())[:-1])
    assert answer.tokens != rig.plain(rig.request(max_tokens=40, ignore_eos=True, **without_last)).tokens


def test_a_tiny_temperature_is_greedy(rig):
    assert rig.same_with_drafts(rig.request(temperature=1e-7, seed=1)) == rig.plain(rig.request())


def test_penalties_and_scores_agree_with_transformers(tmp_path):
    rig = Rig(tmp_path, dtype="float32")
    request = rig.request(repetition_penalty=1.6, min_tokens=30, max_tokens=30, score_prompt=True)
    answer = rig.same_with_drafts(request)

    model = AutoModelForCausalLM.from_pretrained(rig.folder)
    padding = list(range(len(rig.vocabulary.token_bytes), rig.plan.target.vocab))
    tokens = model.generate(
        torch.tensor([request.prompt]),
        do_sample=False,
        repetition_penalty=1.6,
        min_new_tokens=30,
        max_new_tokens=30,
        suppress_tokens=padding,
    )[0]
    assert request.prompt + answer.tokens == tuple(tokens.tolist())
    expected = model(tokens[None, :-1]).logits[0].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
    ours = [entry.logprob for entry in answer.prompt_logprobs + answer.logprobs]
    assert ours == pytest.approx(expected.tolist(), abs=1e-4)


def test_padded_ids_are_never_sampled(rig):
    request = rig.request(temperature=50.0, max_tokens=300, ignore_eos=True)
    outputs = rig.engine(model="small").run([request])["r"]
    assert max(Answer.of(outputs).tokens) < len(rig.vocabulary.token_bytes) < rig.plan.target.vocab
    assert accepted(outputs) > 0


def test_a_seeded_request_for_which_lookup_proposes_nothing_is_served(rig):
    request = rig.request("Hi", temperature=1.0, seed=1234, max_tokens=8)
    outputs = rig.engine(method="ngram", speculative={"prompt_lookup_min": 4}).run([request])["r"]
    assert Answer.of(outputs) == rig.plain(request)
    assert drafted(outputs) == 0


def test_a_requests_own_ceiling_holds_beside_others(rig):
    requests = [rig.request(id=str(own), max_draft_tokens=own, ignore_eos=True) for own in (0, 2, None)]
    expected = rig.plain(requests[0])
    outputs = rig.engine([Scripted({request.id: expected.tokens for request in requests})], ceiling=5).run(requests)
    longest = {id: max(len(output.drafted_by) for output in each) for id, each in outputs.items()}
    assert longest == {"0": 0, "2": 2, "None": 5}
    assert all(Answer.of(each) == expected for each in outputs.values())


@pytest.mark.parametrize(("running", "drafts"), [(2, True), (3, False)])
def test_disable_by_batch_size_rests_speculation_in_larger_batches(rig, running, drafts):
    requests = [rig.request(id=str(index), ignore_eos=True) for index in range(running)]
    engine = rig.engine(model="twin", speculative={"disable_by_batch_size": 2}, prefix_caching=False)
    assert (drafted(engine.run(requests)["0"]) > 0) == drafts


@pytest.mark.parametrize(("prompts", "drafts"), [(1, True), (2, False)])
def test_a_stream_drafts_beside_one_prompt_but_not_while_several_compete(rig, prompts, drafts):
    stream = rig.request(max_tokens=400, ignore_eos=True)
    engine = rig.engine([Scripted({"r": rig.plain(stream).tokens})], adaptive=True, ceiling=2, token_budget=16)
    engine.scheduler.add([stream])
    for _ in range(10):
        engine.step()
    engine.scheduler.add([rig.request([5 + i] * 400, str(i), max_tokens=1) for i in range(prompts)])
    beside = [[output for output in engine.step() if output.request_id == "r"] for _ in range(20)]
    assert any(map(drafted, beside[3:])) == drafts


def test_bad_words_and_chosen_logprobs_agree_with_transformers(tmp_path):
    rig = Rig(tmp_path, dtype="float32")
    lengths = {"min_tokens": 30, "max_tokens": 30}
    free = rig.plain(rig.request(**lengths)).tokens
    words = (free[3:6], free[20:21])
    request = rig.request(bad_words=words, logprob_token_ids=(9, 4), score_prompt=True, prompt_logprobs=1, **lengths)
    answer = rig.same_with_drafts(request)
    assert answer.tokens != free

    model = AutoModelForCausalLM.from_pretrained(rig.folder)
    padding = list(range(len(rig.vocabulary.token_bytes), rig.plan.target.vocab))
    options = {"do_sample": False, "min_new_tokens": 30, "max_new_tokens": 30, "suppress_tokens": padding}
    tokens = model.generate(torch.tensor([request.prompt]), bad_words_ids=[*map(list, words)], **options)[0]
    assert request.prompt + answer.tokens == tuple(tokens.tolist())
    expected, length = model(tokens[None, :-1]).logits[0].log_softmax(-1), len(request.prompt)
    assert all([token for token, _ in scores.top] == [9, 4] for scores in answer.logprobs)
    chosen = torch.tensor([[logprob for _, logprob in scores.top] for scores in answer.logprobs])
    torch.testing.assert_close(chosen, expected[length - 1 :, [9, 4]], atol=1e-3, rtol=0)
    ranks = [
        row.argsort(descending=True).tolist().index(token) + 1
        for row, token in zip(expected, request.prompt[1:], strict=False)
    ]
    assert [(scores.rank, len(scores.top)) for scores in answer.prompt_logprobs] == [(rank, 1) for rank in ranks]


@pytest.mark.parametrize("budget", [0, 5])
@pytest.mark.parametrize("opened", [False, True])
def test_thinking_is_closed_when_its_budget_is_spent_and_the_answer_goes_on(rig, budget, opened):
    opening = "" if opened else "<think>"
    options = {"spec": from_regex(f"{opening}[0-9]*</think>[0-9]+", "regex"), "max_tokens": 40}
    digits = tuple((token, 50.0) for token in rig.vocabulary.encode("7"))
    options |= {"logit_bias": digits}
    assert "</think>" not in rig.text(rig.plain(rig.request(**options)))
    answer = rig.same_with_drafts(rig.request(thinking_budget=ThinkingBudget(budget, opening, "</think>"), **options))
    assert rig.text(answer).startswith(f"{opening}{'7' * budget}</think>777")


def test_a_reply_that_does_not_open_with_thinking_has_no_budget(rig):
    request = rig.request(thinking_budget=ThinkingBudget(0, "<think>", "</think>"))
    assert rig.same_with_drafts(request) == rig.plain(rig.request())


def test_a_tag_after_white_space_is_content_and_so_has_no_budget(rig):
    options = {"spec": from_regex(" <think>[0-9]*</think>", "regex"), "max_tokens": 20}
    options |= {"logit_bias": tuple((token, 50.0) for token in rig.vocabulary.encode("7"))}
    request = rig.request(thinking_budget=ThinkingBudget(0, "<think>", "</think>"), **options)
    assert rig.text(rig.plain(request)).startswith(" <think>777")
