"""Asking the model hub. Only its 404 means that a file is missing, and any other error is named."""

import logging
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

from engine.checkpoint.progress import Progress
from engine.errors import StartupError

logger = logging.getLogger("forerun")


def resolve_commit(name: str, revision: str | None, file: str, cache: Path | None) -> tuple[str | None, bool]:
    """The commit that `revision` stands for now, and whether the hub is within reach.

    The commit is the one in the cache if the hub does not tell, and None if the model has no `file` to ask about.
    """
    cached = try_to_load_from_cache(name, file, cache, revision)
    on_disk = Path(cached).parent.name if isinstance(cached, str) else None
    try:
        newest = get_hf_file_metadata(hf_hub_url(name, file, revision=revision)).commit_hash
    except errors.OfflineModeIsEnabled:
        return on_disk, False
    except Exception as error:  # the hub's client passes on those of its transports
        within_reach = _status(error) not in (None, HTTPStatus.UNAUTHORIZED)  # a download's token may be gone by now
        if on_disk and not isinstance(error, errors.RevisionNotFoundError | errors.EntryNotFoundError):
            logger.warning("%s comes from the download cache, since %s.", name, _cause(error))
            return on_disk, within_reach
        newest = None  # the download tries again, and names what stops it
    if on_disk and on_disk == newest:
        return on_disk, True
    path = download(name, revision, file, cache)  # this moves the cache's branch too, for starts without a network
    return path.parent.name if path else None, True


def download(name: str, revision: str | None, file: str, cache: Path | None) -> Path | None:
    """None if the model has no such file, or if `HF_HUB_OFFLINE` is set and the cache has none."""
    try:
        return Path(hf_hub_download(name, file, revision=revision, cache_dir=cache, tqdm_class=Progress))
    except errors.GatedRepoError as error:
        raise StartupError(f"The model {name!r} is gated; accept its terms on the hub and set HF_TOKEN.") from error
    except errors.RevisionNotFoundError as error:
        raise StartupError(f"The model {name!r} has no revision {revision!r}.") from error
    except errors.RepositoryNotFoundError as error:
        raise StartupError(
            f"The model {name!r} is neither a folder nor on the hub (a private one needs HF_TOKEN)."
        ) from error
    except Exception as error:  # of the hub, its transports or the disk
        # The client reports most failures as a miss in its cache.
        first = (error.__cause__ or error) if isinstance(error, errors.LocalEntryNotFoundError) else error
        if isinstance(first, errors.OfflineModeIsEnabled) or _status(first) == HTTPStatus.NOT_FOUND:
            return None
        raise StartupError(
            f"{file} of {name!r} cannot be fetched, since {_cause(first)}; "
            "try again, or set HF_HUB_OFFLINE=1 to serve what the download cache has."
        ) from error


def _status(error: BaseException) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def _cause(error: BaseException) -> str:
    if isinstance(error, errors.HfHubHTTPError):
        return f"the hub answered {error.response.status_code} {error.response.reason_phrase}".rstrip()
    return f"the request to the hub failed ({' '.join(str(error).split()).rstrip('.') or type(error).__name__})"
