"""What is checked and fetched before anything is deployed, while an error can still be one plain sentence."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import replace
from os.path import abspath, exists, expanduser

from engine.config import Config
from engine.plan import Plan


def prepare_apart(config: Config, initializer: Callable[[], None] | None = None) -> Future[Plan]:
    """In a process of its own, with which torch and transformers then leave memory."""
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("fork"), initializer)
    plan = pool.submit(prepare, config)
    pool.shutdown(wait=False)
    return plan


def prepare(config: Config) -> Plan:
    # These import torch and transformers, which a process that only waits for the plan should not pay for.
    from engine.checkpoint.files import fetch_weights
    from engine.resolve import resolve

    plan = resolve(config)
    if config.load_format != "dummy":
        for spec in plan.models:
            fetch_weights(spec, config.download_dir)
    return plan


def with_absolute_paths(config: Config) -> Config:
    """Ray's processes have another working folder and another home. The model keeps the name it was given."""
    speculation = config.speculative_config
    return replace(
        config,
        served_model_name=config.served_model_name or (config.model,),
        model=_anchored(config.model),
        tokenizer=config.tokenizer and _anchored(config.tokenizer),
        chat_template=config.chat_template and _anchored(config.chat_template),
        download_dir=config.download_dir and abspath(expanduser(config.download_dir)),
        speculative_config=replace(speculation, model=speculation.model and _anchored(speculation.model)),
    )


def _anchored(name: str) -> str:
    """A hub name or a template's text stays as it is."""
    path = expanduser(name)
    return abspath(path) if exists(path) else name
