"""A model's files, found in a folder or fetched from the hub."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.utils import validate_repo_id

from engine.checkpoint import hub
from engine.checkpoint.spec import ModelSpec
from engine.errors import StartupError
from engine.saved import read_json_object

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
PICKLED_WEIGHTS = "pytorch_model.bin"


@dataclass(frozen=True)
class ModelFiles:
    source: str  # a hub name or an absolute folder
    revision: str | None  # on the hub, a commit
    download_dir: str | None
    cache_only: bool = False  # the hub is out of reach, so what is not on disk counts as missing

    @classmethod
    def locate(cls, name: str, revision: str | None, download_dir: str | None, known_by: str = CONFIG) -> "ModelFiles":
        """Fix once what a name stands for, since other processes have other working folders, and branches move.

        `known_by` is the file that the hub is asked about.
        """
        folder = os.path.expanduser(name)
        if os.path.isdir(folder):
            return cls(os.path.abspath(folder), revision, download_dir)
        try:
            validate_repo_id(name)
        except ValueError as error:
            raise StartupError(f"The model {name!r} is neither a folder nor a hub name.") from error
        commit, within_reach = hub.resolve_commit(name, revision, known_by, _cache(download_dir))
        return cls(name, commit or revision, download_dir, cache_only=not within_reach)

    @property
    def is_folder(self) -> bool:
        return Path(self.source).is_absolute()

    def find(self, name: str) -> Path | None:
        """The file, downloaded if need be, or None if the model has none of that name."""
        path, settled = self.look_on_disk(name)
        if settled or self.cache_only:
            return path
        return hub.download(self.source, self.revision, name, _cache(self.download_dir))

    def look_on_disk(self, name: str) -> tuple[Path | None, bool]:
        """The file if it is here, and whether asking the hub could tell no more."""
        if self.is_folder:
            path = Path(self.source, name)
            return path if path.is_file() else None, True
        cached = try_to_load_from_cache(self.source, name, _cache(self.download_dir), self.revision)
        return Path(cached) if isinstance(cached, str) else None, cached is not None

    def read_json(self, name: str) -> dict[str, Any] | None:
        path = self.find(name)
        return None if path is None else read_json_object(path)

    def missing(self, what: str) -> StartupError:
        if self.is_folder:
            return StartupError(f"The folder {self.source} has no {what}.")
        return StartupError(f"The model {self.source!r} has no {what} in the download cache or on a reachable hub.")


def fetch_weights(spec: ModelSpec, download_dir: str | None) -> list[Path]:
    """The model's safetensors files, or else the pickle that it may have, downloaded if need be."""
    files = ModelFiles(spec.source, spec.revision, download_dir)
    names, paths = _weight_files(files, spec.prefix), []
    if spec.may_be_pickled and names == [WEIGHTS]:
        if (path := files.find(WEIGHTS) or files.find(PICKLED_WEIGHTS)) is None:
            raise files.missing(f"{WEIGHTS} or {PICKLED_WEIGHTS}")
        return [path]
    for name in names:
        path = files.find(name)
        if path is None:
            raise files.missing(f"{name} (pickled weights such as pytorch_model.bin are never loaded)")
        paths.append(path)
    return paths


def one_line(error: Exception) -> str:
    """A library's message, fit to stand in brackets within a sentence."""
    return " ".join(str(error).split()).rstrip(".")


def _cache(download_dir: str | None) -> Path | None:
    return Path(download_dir).expanduser() if download_dir else None


def _weight_files(files: ModelFiles, prefix: str) -> list[str]:
    """Those with tensors of that prefix, which may follow a longer one, as beside a vision tower."""
    whole, _ = files.look_on_disk(WEIGHTS)
    index = None if whole else files.read_json(WEIGHTS_INDEX)
    if index is None:
        return [WEIGHTS]
    shards = index.get("weight_map")
    if not isinstance(shards, dict) or not all(_is_shard(name) for name in shards.values()):
        raise StartupError(f"{WEIGHTS_INDEX} of {files.source} must map tensors to safetensors files beside it.")
    return sorted({file for name, file in shards.items() if f".{prefix}" in f".{name}"})


def _is_shard(name: object) -> bool:
    return isinstance(name, str) and name.endswith(".safetensors") and Path(name).name == name
