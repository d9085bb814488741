"""One schema against one contender, in a process of its own, which may hang or crash."""

import json
import multiprocessing
import time
from collections import Counter
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.schemas.causes import Cause
from benchmarks.schemas.contenders import Contender
from engine.vocabulary import Vocabulary

_MATCHING_SECONDS = 120


@dataclass
class Result:
    counts: Counter[str] = field(default_factory=Counter)
    compile_seconds: float | None = None
    token_seconds: float | None = None  # the mean, over the documents that were accepted
    remarks: list[str] = field(default_factory=list)


def run(contender: Contender, case: dict[str, Any], vocabulary: Vocabulary, limit: float) -> Result:
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=_attempt, args=(contender, case, vocabulary, theirs))
    child.start()
    theirs.close()
    try:
        if not ours.poll(limit):
            return Result(Counter(["late"]), remarks=["past the time limit"])
        result: Result = ours.recv()
        if result.counts["compiled"]:
            result = ours.recv() if ours.poll(_MATCHING_SECONDS) else _unfinished(result)
        return result
    except EOFError:
        return Result(Counter(["unfinished"]), remarks=["crashed"])
    finally:
        child.kill()
        child.join()


def _unfinished(result: Result) -> Result:
    return Result(result.counts + Counter(["unfinished"]), result.compile_seconds, remarks=["matching did not end"])


def _attempt(contender: Contender, case: dict[str, Any], vocabulary: Vocabulary, parent: Connection) -> None:
    started = time.perf_counter()
    try:
        compiled = contender(case["schema"])
    except Exception as error:
        parent.send(Result(remarks=[f"refused: {str(error)[:200]}"]))
        return
    result = Result(Counter(["compiled", *["whole"] * compiled.whole]), time.perf_counter() - started)
    parent.send(result)
    seconds, matched = 0.0, 0
    for number, test in enumerate(case.get("tests", ())):
        tokens = vocabulary.encode(json.dumps(test["data"], ensure_ascii=False))
        started = time.perf_counter()
        if accepted := compiled.accepts(tokens):
            seconds, matched = seconds + time.perf_counter() - started, matched + len(tokens)
        if test["valid"]:
            result.counts.update(["valid", *["rejected"] * (not accepted)])
            if not accepted and compiled.explain:
                result.counts[cause := compiled.explain(test["data"])] += 1
                result.remarks += [f"valid document {number} rejected {cause}"] * (cause is Cause.VALUE)
        elif compiled.whole:
            result.counts.update(["invalid", *["accepted"] * accepted])
            result.remarks += [f"invalid document {number} accepted"] * accepted
    result.token_seconds = seconds / matched if matched else None
    parent.send(result)
