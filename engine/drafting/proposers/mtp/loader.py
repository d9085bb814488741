"""Finds and loads an MTP head. One that only `auto` has asked for never keeps the server from starting."""

import logging
from dataclasses import replace

from engine.checkpoint.files import ModelFiles
from engine.drafting.interface import LoadedDraft
from engine.drafting.proposers.head import HeadProposer
from engine.drafting.proposers.mtp.assistant import AssistantProposer
from engine.drafting.proposers.mtp.assistant_files import is_assistant, load_assistant, read_assistant
from engine.drafting.proposers.mtp.head import LayerHead
from engine.drafting.proposers.mtp.spec import head_spec, is_stored
from engine.drafting.proposers.mtp.weights import load_mtp_weights
from engine.errors import StartupError
from engine.model.cache import asked_blocks, count_blocks
from engine.model.decoder import Decoder
from engine.model.shard import Shard
from engine.model.weights import Weights, megabytes
from engine.plan import DraftSpec, Plan
from engine.ranks.rank import Rank

logger = logging.getLogger("forerun")


class MtpLoader:
    noun = "an MTP head"

    def claims(self, files: ModelFiles) -> bool:
        return is_assistant(files)

    def read(self, plan: Plan, files: ModelFiles) -> DraftSpec | None:
        config, head = plan.config, plan.target.mtp
        if config.speculative_config.model and is_assistant(files):
            return read_assistant(plan, files)
        if config.speculative_config.method != "auto":
            return _read(plan, files)
        if head is None or (config.load_format == "dummy" and not head.declared):
            return None
        try:
            return _read(plan, files)
        except StartupError as error:
            logger.log(logging.WARNING if head.declared else logging.INFO, "Drafts come from no MTP head. %s", error)
            return None

    def load(self, plan: Plan, draft: DraftSpec, rank: Rank, target: Weights, spare_bytes: int | None) -> LoadedDraft:
        assert draft.model
        if draft.model.mtp is None:
            return _load_assistant(plan, draft, rank)
        spec, config = draft.model, plan.config
        optional = config.speculative_config.method == "auto"
        idle = draft.taps if rank.group else ()  # the followers tap whether or not the head loads, and ranks must agree
        try:
            weights = load_mtp_weights(spec, plan, rank.kernels, target)
        except StartupError as error:
            if not optional:
                raise
            logger.warning("Drafts come from no MTP head. %s", error)
            return LoadedDraft("no MTP head, as it cannot be loaded", taps=idle)
        size = weights.nbytes(target)
        fixed = config.max_model_len or asked_blocks(plan)  # otherwise the KV cache gives way
        if optional and fixed and spare_bytes is not None and size > spare_bytes:
            spare = megabytes(max(0, spare_bytes))
            return LoadedDraft(f"no MTP head, as it needs {megabytes(size)} and {spare} are to spare", taps=idle)

        def start(rank: Rank, decoder: Decoder) -> HeadProposer:
            max_len = min(plan.draft_max_len, decoder.max_model_len)
            return HeadProposer(LayerHead(spec, weights, decoder, max_len), decoder, max_len)

        where = " on rank 0" if rank.group else ""
        return LoadedDraft(f"the MTP head of {spec.source}{where} ({megabytes(size)})", start, draft.taps)


def _read(plan: Plan, files: ModelFiles) -> DraftSpec:
    config, spec = plan.config, head_spec(plan, files)
    if config.speculative_config.draft_tensor_parallel_size not in (None, 1):
        raise StartupError("An MTP head runs on rank 0 alone; drop draft_tensor_parallel_size.")
    if config.load_format != "dummy" and not is_stored(spec, config.download_dir):
        raise StartupError(
            f"The weights of {spec.source} have no {spec.prefix}* tensors, which fine-tuning and quantizing often "
            "drop; with the method mtp, `model` may name the original model, whose head is then used."
        )
    draft = DraftSpec("mtp", 1, spec, (len(plan.target.layers),))
    if config.max_model_len:  # the head's KV makes each block larger
        count_blocks(replace(plan, draft=draft), None, Shard(0, config.tensor_parallel_size))
    return draft


def _load_assistant(plan: Plan, draft: DraftSpec, rank: Rank) -> LoadedDraft:
    assistant = load_assistant(plan, draft, rank.kernels)

    def start(rank: Rank, decoder: Decoder) -> AssistantProposer:
        return AssistantProposer(assistant, decoder, min(plan.draft_max_len, decoder.max_model_len))

    return LoadedDraft(f"the MTP head {assistant.spec.source} ({megabytes(assistant.nbytes)})", start, draft.taps)
