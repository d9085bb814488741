"""Each command line as it was typed, but for the models' paths, and the requests that it met."""

import os
import random
import shlex
from pathlib import Path
from typing import NamedTuple

from benchmarks.deployments import checkpoints
from deployments.cli.bench.workloads import Episode, Json
from test_support.grammars import random_schema

_MERGING = """MODEL --host 0.0.0.0 --port 8080 --trust-remote-code
  --gpu-memory-utilization 0.9 --dtype auto --tensor-parallel-size 4 --max-num-batched-tokens 131072
  --max-model-len 131072 --max-num-seqs 8 --enable-prefix-caching --enforce-eager
  --speculative-config '{"method":"ngram","prompt_lookup_min":10,"prompt_lookup_max":50,"num_speculative_tokens":300}'
  --rope-scaling '{"factor":4.0,"original_max_position_embeddings":32768,"rope_type":"yarn"}'"""

_SCHEMAS = """--model MODEL --served-model-name model --max-model-len 8192
  --max-seq-len-to-capture 8192 --distributed-executor-backend mp --disable-log-requests
  --tensor-parallel-size 2 --pipeline-parallel-size 1 --disable-custom-all-reduce --uvicorn-log-level error
  --max-num-seqs 32 --gpu-memory-utilization 0.95 --enable-prefix-caching --enable-chunked-prefill
  --max-num-batched-tokens 4096 --speculative-model DRAFT
  --speculative-draft-tensor-parallel-size 2 --num-speculative-tokens 3
  --speculative-disable-by-batch-size 10 --compilation-config 3"""

_SEEDED = """--model=MODEL --port=5001 --seed 1234 --trust-remote-code
  --tensor-parallel-size=1 --max-num-batched-tokens=131072 --max-log-len=100 --max-model-len=131072
  --max-num-seqs=17 --use-v2-block-manager --num-speculative-tokens=5 --ngram-prompt-lookup-max=4
  --speculative-model="[ngram]" --download-dir=$HOME/.cache/huggingface/hub"""

_LONG_ANSWERS = """MODEL --tensor-parallel-size 4 --speculative-model "[ngram]"
  --num-speculative-tokens 5 --ngram-prompt-lookup-min 1 --ngram-prompt-lookup-max 3 --max-num-seqs 8
  --max-model-len 20480 --max-num-batched-tokens 32768 --num-scheduler-steps 1"""

_CUE = 50  # tokens of the passage at the prompt's end
_ORDINARY_TOKENS = range(3, 259)  # the bytes


class Size(NamedTuple):
    prompt: int
    passage: int
    answer: int


FULL = Size(prompt=50_000, passage=4_000, answer=10_240)
SHORT = Size(prompt=3_000, passage=1_200, answer=200)


class Case(NamedTuple):
    words: list[str]  # after `forerun serve`
    episodes: list[Episode]  # sent at once
    tokens: int | None  # in each answer, where that is known


def merging(folder: Path, size: Size) -> Case:
    """A long prompt, of which the answer repeats a passage."""
    model, passage = checkpoints.write_copier(folder, size.passage)
    filler = random.Random(0).choices(_ORDINARY_TOKENS, k=size.prompt - len(passage) - _CUE)
    prompt = filler[: len(filler) // 2] + passage + filler[len(filler) // 2 :] + passage[:_CUE]
    body = {"prompt": prompt, "max_tokens": len(passage), "temperature": 0, "top_p": 0.1, "top_k": 1}
    return Case(_words(_MERGING, model), [Episode(body)], len(passage) - _CUE + 1)


def schemas(folder: Path, size: Size) -> Case:
    target = checkpoints.write_gptq_qwen(folder / "target" / "model", layers=4, vocab=640)
    draft = checkpoints.write_gptq_qwen(folder / "draft" / "model", layers=1, vocab=512)
    formats = [{"name": "answer", "schema": random_schema(random.Random(seed))} for seed in range(8)]
    episodes = [
        _chat(seed, response_format={"type": "json_schema", "json_schema": each}, max_tokens=2000)
        for seed, each in enumerate(formats)
    ]
    return Case(_words(_SCHEMAS, target, draft), episodes, None)


def seeded(folder: Path, size: Size) -> Case:
    """So short that lookup has nothing to propose."""
    body = {"prompt": "Hi", "max_tokens": 2, "temperature": 1, "seed": 42, "ignore_eos": True}
    return Case(_words(_SEEDED, checkpoints.write_phi(folder)), [Episode(body)], 2)


def long_answers(folder: Path, size: Size) -> Case:
    episodes = [_chat(seed, max_tokens=size.answer, ignore_eos=True) for seed in range(8)]
    return Case(_words(_LONG_ANSWERS, checkpoints.write_qwen(folder)), episodes, size.answer)


CASES = merging, schemas, seeded, long_answers


def _chat(seed: int, **fields: object) -> Episode:
    """Every other one is greedy."""
    body: Json = {"messages": [{"role": "user", "content": f"Hello {seed}"}], "seed": seed, "temperature": seed % 2}
    return Episode(body | fields)


def _words(line: str, model: Path, draft: Path | None = None) -> list[str]:
    words = map(os.path.expandvars, shlex.split(line))
    return [str(draft) if word == "DRAFT" else word.replace("MODEL", str(model)) for word in words]
