"""Starts the proposers that a plan turns on, and writes the start-up line that names them."""

import logging
from collections.abc import Sequence

from engine.drafting.interface import DraftLoader, Labelled, LoadedDraft
from engine.drafting.registry import Loads, turned_on
from engine.model.weights import Weights
from engine.plan import Plan
from engine.ranks.rank import Rank
from engine.vocabulary import Vocabulary

logger = logging.getLogger("forerun")


def free_proposers(plan: Plan, vocabulary: Vocabulary) -> list[Labelled]:
    config = plan.config.speculative_config
    entries = turned_on(config.method) if config.num_speculative_tokens else []
    return [(entry.label, entry.load()(plan, vocabulary)) for entry in entries if entry.loads is Loads.NOTHING]


def load_draft(plan: Plan, rank: Rank, target: Weights, spare_bytes: int | None) -> LoadedDraft:
    """This rank's share of the draft model, if it has one."""
    config, draft = plan.config.speculative_config, plan.draft
    if draft is None or config.num_speculative_tokens == 0:
        return LoadedDraft(f"no draft model, as the method is {config.method}")
    if rank.shard.rank >= draft.ranks:  # a tap of the last output changes the rows that the ranks add up
        return LoadedDraft("the draft model runs on rank 0", taps=draft.taps)
    (entry,) = (entry for entry in turned_on(draft.method) if entry.loads is not Loads.NOTHING)
    loader: DraftLoader = entry.load()()
    return loader.load(plan, draft, rank, target, spare_bytes)


def log_proposers(plan: Plan, proposers: Sequence[Labelled], draft: LoadedDraft) -> None:
    config = plan.config.speculative_config
    if not proposers:
        cause = "the method is none" if config.method == "none" else "num_speculative_tokens is 0"
        logger.info("Speculation is off, as %s.", cause)
        return
    names = ", ".join(label for label, _ in proposers)
    length = "adaptive, up to" if config.adaptive else "always up to"
    shape = f"{length} {config.num_speculative_tokens} tokens"
    if config.branches:
        shape += f" deep, in trees of up to {config.tree_rows} rows" if config.tree_rows else " deep, in trees"
    logger.info("Drafts (%s) come from %s; %s.", shape, names, draft.summary)
