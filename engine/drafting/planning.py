"""Checks the settings of speculation, and finds the draft model that they mean. No weights are loaded."""

import logging

from engine.checkpoint.files import ModelFiles
from engine.config import SpeculativeConfig
from engine.drafting.interface import DraftLoader
from engine.drafting.registry import METHODS, PROPOSERS, Loads, turned_on
from engine.errors import StartupError
from engine.plan import DraftSpec, Plan

logger = logging.getLogger("forerun")


def check_speculation(speculation: SpeculativeConfig) -> None:
    method, model = speculation.method, speculation.model
    if method not in METHODS:
        raise StartupError(f"The speculative method must be one of {', '.join(METHODS)}, not {method!r}.")
    entries = turned_on(method)
    loads = {entry.loads for entry in entries} - {Loads.NOTHING}
    if loads == {Loads.CHECKPOINT} and model is None:
        raise StartupError(f"The speculative method {method} needs a model to draft with; set `model`.")
    if loads.isdisjoint((Loads.CHECKPOINT, Loads.EITHER)) and model is not None:
        raise StartupError(f"The speculative method {method} uses no draft model, yet `model` is {model!r}.")
    if speculation.quantization in ("int8", "int4") and not loads:
        raise StartupError(
            f"The speculative quantization {speculation.quantization} has nothing to round under the method {method}."
        )
    if speculation.max_model_len is not None and entries and not loads:
        raise StartupError(f"The speculative max_model_len limits a draft model, and the method {method} has none.")
    if speculation.draft_vocab_size and entries and model is None:
        raise StartupError("draft_vocab_size narrows a separate draft model; set `model`, or drop it.")
    usual = SpeculativeConfig.prompt_lookup_min, SpeculativeConfig.prompt_lookup_max
    lookup = speculation.prompt_lookup_min, speculation.prompt_lookup_max
    if lookup != usual and entries and all(entry.label != "lookup" for entry in entries):
        raise StartupError(
            f"The speculative method {method} does no lookup; drop prompt_lookup_min and _max, or use auto."
        )


def plan_draft(plan: Plan) -> DraftSpec | None:
    """`plan` is complete but for its draft. Raises `StartupError`."""
    config, speculation = plan.config, plan.config.speculative_config
    ranks, asked = config.tensor_parallel_size, speculation.draft_tensor_parallel_size
    if asked not in (None, 1, ranks):
        raise StartupError(f"draft_tensor_parallel_size must be 1 or --tensor-parallel-size ({ranks}), not {asked}.")
    # A checkpoint is known by its files, whatever the method, so that an error can name the right one.
    files = ModelFiles.locate(speculation.model, None, config.download_dir) if speculation.model else None
    allowed = turned_on(speculation.method)
    for entry in reversed(PROPOSERS if files else allowed):
        if entry.loads not in (Loads.CHECKPOINT if files else Loads.TARGET, Loads.EITHER):
            continue
        loader: DraftLoader = entry.load()()
        # A model with a head is a draft model too, so there only the method tells which is meant.
        named = entry.loads is Loads.EITHER and speculation.method in entry.methods
        if files and not named and not loader.claims(files):
            continue
        if entry not in allowed:
            raise StartupError(
                f"The speculative method is {speculation.method}, but {speculation.model} is {loader.noun}; "
                f"use {entry.methods[0]}."
            )
        source = files or ModelFiles(plan.target.source, plan.target.revision, config.download_dir)
        if speculation.draft_vocab_size and "draft_model" not in entry.methods:
            raise StartupError(f"draft_vocab_size narrows a separate draft model, not {loader.noun}; drop it.")
        if draft := loader.read(plan, source):
            return draft
    if asked not in (None, ranks):
        logger.info("draft_tensor_parallel_size changes nothing without a draft model.")
    return None
