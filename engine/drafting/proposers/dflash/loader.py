"""Finds and loads a DFlash head."""

from engine.checkpoint.files import ModelFiles
from engine.drafting.interface import LoadedDraft
from engine.drafting.proposers.dflash.head import DFlashHead
from engine.drafting.proposers.dflash.proposer import DFlashProposer
from engine.drafting.proposers.dflash.spec import DFlashSpec, is_head, read_dflash
from engine.drafting.proposers.dflash.weights import load_dflash_weights
from engine.model.decoder import Decoder
from engine.model.weights import Weights
from engine.plan import DraftSpec, Plan
from engine.ranks.rank import Rank


class DFlashLoader:
    noun = "a DFlash head"

    def claims(self, files: ModelFiles) -> bool:
        return is_head(files)

    def read(self, plan: Plan, files: ModelFiles) -> DraftSpec:
        options = dict(vars(read_dflash(files, plan)))
        return DraftSpec("dflash", 1, options.pop("model"), options.pop("taps"), options)

    def load(self, plan: Plan, draft: DraftSpec, rank: Rank, target: Weights, spare_bytes: int | None) -> LoadedDraft:
        spec, kernels, speculation = dflash_spec(draft), rank.kernels, plan.config.speculative_config
        weights = load_dflash_weights(spec, plan, kernels, target)

        def start(rank: Rank, decoder: Decoder) -> DFlashProposer:
            max_len = min(plan.draft_max_len, decoder.max_model_len)
            limits = max_len, plan.config.max_num_seqs, speculation.num_speculative_tokens
            return DFlashProposer(DFlashHead(spec, weights, kernels, decoder.cache, *limits), decoder, max_len)

        summary = f"the DFlash head {speculation.model}, which guesses {spec.block - spec.first_guess} tokens a pass"
        return LoadedDraft(summary, start, draft.taps)


def dflash_spec(draft: DraftSpec) -> DFlashSpec:
    assert draft.model
    return DFlashSpec(draft.model, draft.taps, **draft.options)
