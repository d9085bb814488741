"""All that was given, by name, becomes the configuration. Nothing is dropped in silence."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from deployments.settings import flags
from deployments.settings.api_keys import read_api_keys
from deployments.settings.config_file import read_config_file
from deployments.settings.flags import Flag, Launch
from deployments.settings.speculation import read_speculation
from deployments.settings.values import convert, unknown
from engine.config import Config
from engine.errors import StartupError

logger = logging.getLogger("forerun")

Spell = Callable[[str], str]


def read_flags(arguments: Mapping[str, Any]) -> tuple[Config, Launch]:
    """For `forerun serve`."""
    given = _gather(arguments, flags.spell)
    launch = Launch(**_converted(flags.LAUNCH, given, flags.spell))
    return _config(given, flags.spell), launch


def read_keys(arguments: Mapping[str, Any]) -> Config:
    """For the builder of `serve run`."""
    given = _gather(arguments, str)
    for flag in flags.LAUNCH:
        if flag.name in given:
            raise StartupError(
                f"{flag.name} is Serve's to set, through http_options or logging_config in its config file "
                "or through `serve run --address`; `forerun serve` takes it as a flag."
            )
    return _config(given, str)


def _gather(arguments: Mapping[str, Any], spell: Spell) -> dict[str, Any]:
    given = _by_name(arguments, spell)
    if "config" in given:
        path = Path(convert(flags.CONFIG_FILE, given.pop("config"), spell("config"))).expanduser()
        given = _by_name(read_config_file(path, [flag.name for flag in flags.ALL]), spell) | given
        if "config" in given:
            raise StartupError(f"The config file {path} cannot name another config file.")
    return given


def _by_name(arguments: Mapping[Any, Any], spell: Spell) -> dict[str, Any]:
    names = [flag.name for flag in flags.ALL]
    given: dict[str, Any] = {}
    for key, value in arguments.items():
        name = str(key).replace("-", "_")
        if name not in names:
            raise unknown("setting", spell(name), map(spell, names))
        if name in given:
            raise StartupError(f"{spell(name)} is given twice.")
        if value is not None:
            given[name] = value
    return given


def _converted(group: Sequence[Flag], given: Mapping[str, Any], spell: Spell) -> dict[str, Any]:
    return {flag.name: convert(flag, given[flag.name], spell(flag.name)) for flag in group if flag.name in given}


def _config(given: Mapping[str, Any], spell: Spell) -> Config:
    _refuse_unsupported(given, spell)
    if "model" not in given:
        raise StartupError(f"No model is given; set {spell('model')} to a hub name or a folder.")
    plain = [flag for flag in flags.ENGINE if flag.name not in ("speculative_config", "api_key")]
    keys = read_api_keys(given.get("api_key"), spell("api_key"))
    config = Config(**_converted(plain, given, spell), speculative_config=read_speculation(given, spell), api_key=keys)
    if config.most_replicas < config.data_parallel_size:
        raise StartupError(f"{spell('max_replicas')} cannot be less than {spell('data_parallel_size')}.")
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", config.metrics_prefix):
        raise StartupError(
            f"{spell('metrics_prefix')} must be letters, digits and underscores, with no digit first, "
            f"not {config.metrics_prefix!r}."
        )
    sizes = ("gpu_memory_utilization", "kv_cache_memory_bytes", "num_gpu_blocks_override")
    for weaker, stronger in pairwise(name for name in sizes if name in given):
        logger.info("%s changes nothing beside %s.", spell(weaker), spell(stronger))
    _log_inert(given, spell)
    return config


def _refuse_unsupported(given: Mapping[str, Any], spell: Spell) -> None:
    stages = flags.STAGES.name
    if (count := _converted([flags.STAGES], given, spell).get(stages, 1)) != 1:
        raise StartupError(f"{spell(stages)} {count} is not supported yet; only 1 is.")


def _log_inert(given: Mapping[str, Any], spell: Spell) -> None:
    reasons = {flag.name: flag.help for flag in flags.INERT}
    reasons["pipeline_parallel_size"] = "A replica always has one stage."
    for name, reason in reasons.items():
        if name in given:
            logger.info("%s changes nothing. %s", spell(name), reason)
