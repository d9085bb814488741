"""Spec-Bench's file of questions, and samples of it."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from deployments.cli.bench.errors import BenchError
from deployments.cli.bench.json_lines import Lines, read_lines
from deployments.cli.bench.workloads import Episode

MAX_TOKENS = 1024  # Spec-Bench's own default
# Spec-Bench reports these together, as one of its six tasks.
MT_BENCH = frozenset({"writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities"})


@dataclass(frozen=True)
class Question:
    category: str
    turns: tuple[str, ...]  # the user's messages; each follows the answer to the one before

    def episode(self, max_tokens: int = MAX_TOKENS) -> Episode:
        body = {"messages": [{"role": "user", "content": self.turns[0]}], "max_tokens": max_tokens}
        return Episode(body, follow_ups=self.turns[1:], category=self.category)


def read_questions(path: Path) -> list[Question]:
    """In the file's order. Raises `BenchError`."""
    return parse_questions(read_lines(path))


def holds_questions(lines: Lines) -> bool:
    """The first line decides. A request stays one whatever other fields it has."""
    first = next(iter(lines.values()))
    keys = set(first) if isinstance(first, dict) else set()
    return bool(keys & {"turns", "question_id"}) and not keys & {"messages", "prompt", "body"}


def parse_questions(lines: Lines) -> list[Question]:
    return [_question(value, place) for place, value in lines.items()]


def sample_questions(questions: Sequence[Question], count: int, seed: int = 0) -> list[Question]:
    """One of each category, the largest first, and then in proportion to their sizes. None comes twice.

    Under one seed, a sample is the beginning of every larger one.
    """
    if not 0 <= count <= len(questions):
        raise BenchError(f"Cannot draw {count} of {len(questions)} questions.")
    categories = defaultdict(list)
    for question in random.Random(seed).sample(questions, len(questions)):
        categories[question.category].append(question)
    # A question is due once that share of its category has been drawn. The sort is stable, so the seed breaks ties.
    due = [
        ((rank / len(members), -len(members)), question)
        for members in categories.values()
        for rank, question in enumerate(members)
    ]
    return [question for _, question in sorted(due, key=lambda pair: pair[0])[:count]]


def _question(value: Any, place: str) -> Question:
    if not isinstance(value, dict) or not value.keys() >= {"category", "turns"}:
        raise BenchError(f"{place}: a question is a JSON object with `category` and `turns`.")
    category, turns = value["category"], value["turns"]
    if not (_is_text(category) and category.isprintable()):
        raise BenchError(f"{place}: `category` must be a name, not {category!r:.60}.")
    if not (isinstance(turns, list) and turns):
        raise BenchError(f"{place}: `turns` must be a list of one or more of the user's messages.")
    if faulty := [number for number, turn in enumerate(turns, 1) if not _is_text(turn)]:
        raise BenchError(f"{place}: turn {faulty[0]} is empty, or is not a string.")
    return Question(category, tuple(turns))


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())
