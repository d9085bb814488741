"""A model's files, found in a folder or fetched from the hub."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.checkpoint.progress import Progress
from engine.checkpoint.spec import ModelSpec
from engine.errors import StartupError
from engine.saved import read_json_object

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class ModelFiles:
    source: str  # a hub name or an absolute folder
    revision: str | None
    download_dir: str | None

    @classmethod
    def locate(cls, name: str, revision: str | None, download_dir: str | None) -> "ModelFiles":
        """Tell a folder from a hub name once, since other processes have other working directories."""
        from huggingface_hub.utils import validate_repo_id

        folder = os.path.expanduser(name)
        if os.path.isdir(folder):
            return cls(os.path.abspath(folder), revision, download_dir)
        try:
            validate_repo_id(name)
        except ValueError as error:
            raise StartupError(f"The model {name!r} is neither a folder nor a hub name.") from error
        return cls(name, revision, download_dir)

    @property
    def _is_folder(self) -> bool:
        return Path(self.source).is_absolute()

    @property
    def _cache(self) -> Path | None:
        return Path(self.download_dir).expanduser() if self.download_dir else None

    def find(self, name: str) -> Path | None:
        """The file, downloaded if need be, or None if the model has none of that name.

        The hub is always asked about config.json, which is read first and moves the cache to the revision's
        newest commit. For other files the cache's word stands, so a model on disk starts without a network.
        """
        path, settled = self.look_on_disk(name)
        return path if self._is_folder or (settled and name != CONFIG) else self._download(name)

    def look_on_disk(self, name: str) -> tuple[Path | None, bool]:
        """The file if it is here, and whether asking the hub could tell no more."""
        if self._is_folder:
            path = Path(self.source, name)
            return path if path.is_file() else None, True
        from huggingface_hub import try_to_load_from_cache

        cached = try_to_load_from_cache(self.source, name, self._cache, self.revision)
        return Path(cached) if isinstance(cached, str) else None, cached is not None

    def read_json(self, name: str) -> dict[str, Any] | None:
        path = self.find(name)
        return None if path is None else read_json_object(path)

    def _download(self, name: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(
                hf_hub_download(self.source, name, revision=self.revision, cache_dir=self._cache, tqdm_class=Progress)
            )
        except errors.EntryNotFoundError:  # also when the hub is out of reach and the cache lacks the file
            return None
        except errors.GatedRepoError as error:
            raise StartupError(
                f"The model {self.source!r} is gated; accept its terms on the hub and set HF_TOKEN."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise StartupError(f"The model {self.source!r} has no revision {self.revision!r}.") from error
        except errors.RepositoryNotFoundError as error:
            raise StartupError(
                f"The model {self.source!r} is neither a folder nor on the hub (a private one needs HF_TOKEN)."
            ) from error
        except Exception as error:  # the hub's client passes on those of its transports and of the disk
            raise StartupError(f"{name} of {self.source!r} cannot be downloaded ({one_line(error)}).") from error

    def missing(self, what: str) -> StartupError:
        if self._is_folder:
            return StartupError(f"The folder {self.source} has no {what}.")
        return StartupError(f"The model {self.source!r} has no {what} in the download cache or on a reachable hub.")


def fetch_weights(spec: ModelSpec, download_dir: str | None) -> list[Path]:
    """The model's safetensors files, downloaded if need be."""
    files = ModelFiles(spec.source, spec.revision, download_dir)
    paths = []
    for name in _weight_files(files):
        path = files.find(name)
        if path is None:
            raise files.missing(f"{name} (pickled weights such as pytorch_model.bin are never loaded)")
        paths.append(path)
    return paths


def one_line(error: Exception) -> str:
    """A library's message, fit to stand in brackets within a sentence."""
    return " ".join(str(error).split()).rstrip(".")


def _weight_files(files: ModelFiles) -> list[str]:
    whole, _ = files.look_on_disk(WEIGHTS)
    index = None if whole else files.read_json(WEIGHTS_INDEX)
    if index is None:
        return [WEIGHTS]
    shards = index.get("weight_map")
    if not isinstance(shards, dict) or not all(_is_shard(name) for name in shards.values()):
        raise StartupError(f"{WEIGHTS_INDEX} of {files.source} must map tensors to safetensors files beside it.")
    return sorted(set(shards.values()))


def _is_shard(name: object) -> bool:
    return isinstance(name, str) and name.endswith(".safetensors") and Path(name).name == name
