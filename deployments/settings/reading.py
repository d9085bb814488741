"""All that was given, by name, becomes the configuration. Nothing is dropped in silence."""

import logging
import os
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from deployments.settings import flags, verdicts
from deployments.settings.api_keys import read_api_keys
from deployments.settings.complaints import Complaints
from deployments.settings.config_file import read_config_file
from deployments.settings.flags import Flag, Launch
from deployments.settings.speculation import read_speculation
from deployments.settings.spellings import Spell, by_name
from deployments.settings.values import convert
from engine.config import Config
from engine.errors import StartupError

logger = logging.getLogger("forerun")

# The first of each pair does nothing without the second.
_NEEDS = (
    ("ssl_keyfile", "ssl_certfile"),
    ("ssl_ciphers", "ssl_certfile"),
    ("ssl_ca_certs", "ssl_certfile"),
    ("ssl_cert_reqs", "ssl_ca_certs"),
)


def read_flags(arguments: Mapping[str, Any]) -> tuple[Config, Launch]:
    """For `forerun serve`."""
    complaints = Complaints()
    given = _gather(arguments, flags.spell, complaints)
    where = _converted(flags.LAUNCH, given, flags.spell, complaints)
    for name, needed in _NEEDS:
        if where.get(name) and needed not in given:
            complaints.append(f"{flags.spell(name)} needs {flags.spell(needed)}.")
    for name in where.keys() & {"ssl_certfile", "ssl_keyfile", "ssl_ca_certs"}:
        where[name] = os.path.abspath(os.path.expanduser(where[name]))  # the router has another folder and home
    config, launch = _config(given, flags.spell, complaints), Launch(**where)
    if launch.ssl_ca_certs and not launch.ssl_cert_reqs:
        logger.warning("--ssl-ca-certs changes nothing without --ssl-cert-reqs: no client's certificate is checked.")
    return config, launch


def read_keys(arguments: Mapping[str, Any]) -> Config:
    """For the builder of `serve run`."""
    complaints = Complaints()
    given = _gather(arguments, str, complaints)
    complaints += [
        f"{flag.name} is Serve's to set, through http_options or logging_config in its config file "
        "or through `serve run --address`; `forerun serve` takes it as a flag."
        for flag in flags.LAUNCH
        if flag.name in given
    ]
    return _config(given, str, complaints)


def _gather(arguments: Mapping[str, Any], spell: Spell, complaints: Complaints) -> dict[str, Any]:
    from_file: dict[str, Any] = {}
    if arguments.get("config") is not None:
        path = Path(convert(flags.CONFIG_FILE, arguments["config"], spell("config"))).expanduser()
        from_file = by_name(read_config_file(path, complaints), spell, complaints, {})
        if "config" in from_file:
            raise StartupError(f"The config file {path} cannot name another config file.")
    return by_name(arguments, spell, complaints, from_file)


def _converted(group: Sequence[Flag], given: Mapping[str, Any], spell: Spell, complaints: Complaints) -> dict[str, Any]:
    values = {}
    for flag in group:
        if flag.name in given:
            with complaints.collecting():
                values[flag.name] = convert(flag, given[flag.name], spell(flag.name))
    return values


def _config(given: Mapping[str, Any], spell: Spell, complaints: Complaints) -> Config:
    """Raises the complaints so far with its own."""
    unused = [flag for flag in verdicts.UNUSED if flag.name in given]
    for flag in unused:
        with complaints.collecting():
            _check_unused(flag, given[flag.name], spell(flag.name))
    plain = [flag for flag in flags.ENGINE if flag.name not in ("speculative_config", "api_key")]
    values = _converted(plain, given, spell, complaints)
    with complaints.collecting():
        values["api_key"] = read_api_keys(given.get("api_key"), spell("api_key"))
    with complaints.collecting():
        values["speculative_config"] = read_speculation(given, spell)
    if "max_replicas" in values and values["max_replicas"] < values.get("data_parallel_size", 1):
        complaints.append(f"{spell('max_replicas')} cannot be less than {spell('data_parallel_size')}.")
    complaints.raise_any()
    if "model" not in given:  # only now, since a refused flag may have taken it for its value
        raise StartupError(f"No model is given; set {spell('model')} to a hub name or a folder.")

    sizes = ("gpu_memory_utilization", "kv_cache_memory_bytes", "num_gpu_blocks_override")
    for weaker, stronger in pairwise(name for name in sizes if name in given):
        logger.info("%s changes nothing beside %s.", spell(weaker), spell(stronger))
    if values.get("load_format") == "safetensors":
        logger.info("%s %s changes nothing. That is the default.", spell("load_format"), values.pop("load_format"))
    for flag in unused:
        logger.info("%s changes nothing. %s", spell(flag.name), flag.help)
    return Config(**values)


def _check_unused(flag: Flag, value: Any, label: str) -> None:
    """Refuses a value that asks for something which forerun does not do."""
    if flag.accepted is None:
        return
    if not flag.accepted:  # its value is not shown, as it may be a token
        raise StartupError(f"{label} is not supported. {flag.help}")
    value = convert(flag, value, label)
    words = [f"{key}={member}" for key, member in value.items()] if flag.is_object else [str(value)]
    if others := [word for word in words if word.lower().removesuffix(".0") not in flag.accepted]:
        if flag.type is bool:
            raise StartupError(f"{label} {'is not supported' if value else 'cannot be turned off'}. {flag.help}")
        raise StartupError(f"{label} {others[0]} is not supported, only {' or '.join(flag.accepted)}. {flag.help}")
