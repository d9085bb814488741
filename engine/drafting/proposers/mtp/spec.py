"""Finds the MTP head in the target's checkpoint, or in another of the same model."""

from dataclasses import replace

from engine.checkpoint.files import ModelFiles, fetch_weights
from engine.checkpoint.spec import ModelSpec
from engine.checkpoint.tensors import StoredCheckpoint
from engine.errors import StartupError
from engine.plan import Plan


def head_spec(plan: Plan, files: ModelFiles) -> ModelSpec:
    """The head as a model of one layer. It has the target's RoPE, wherever its tensors come from."""
    target = plan.target
    if (head := target.mtp) is None:
        raise StartupError(
            f"{target.source} has no MTP head, as only Qwen3-Next and Qwen3.5 hold one; "
            "with Gemma 4, set the speculative `model` to its assistant."
        )
    holder = target if files.source == target.source else _lender(files, target)
    return replace(holder, layers=(head.layer,), mtp=head, prefix=head.prefix)


def is_stored(spec: ModelSpec, download_dir: str | None) -> bool:
    """Only a header can tell, since a fine-tune may keep its model's index. So this fetches the head's files."""
    return StoredCheckpoint(spec.source, fetch_weights(spec, download_dir)).has_prefix(spec.prefix)


def _lender(files: ModelFiles, target: ModelSpec) -> ModelSpec:
    from engine.checkpoint.config_json import model_spec, read_settings  # transformers, which no worker loads

    other = model_spec(files, read_settings(files, {}), target.dtype)
    if other.mtp is None:
        raise StartupError(f"The speculative method is mtp, but {other.source} has no MTP head; use draft_model.")
    if (other.hidden, other.vocab) != (target.hidden, target.vocab):
        raise StartupError(
            f"The MTP head of {other.source} is for hidden_size {other.hidden} and vocab_size {other.vocab}, "
            f"but {target.source} has {target.hidden} and {target.vocab}."
        )
    return other
