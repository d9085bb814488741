"""Finds and loads an EAGLE-3 head."""

from engine.checkpoint.files import ModelFiles
from engine.drafting.interface import LoadedDraft
from engine.drafting.proposers.eagle.head import EagleHead
from engine.drafting.proposers.eagle.spec import EagleSpec, is_head, read_eagle
from engine.drafting.proposers.eagle.weights import load_eagle_weights
from engine.drafting.proposers.head import HeadProposer
from engine.model.cache import KVCache
from engine.model.decoder import Decoder
from engine.model.weights import Weights
from engine.plan import DraftSpec, Plan
from engine.ranks.rank import Rank


class EagleLoader:
    noun = "an EAGLE-3 head"

    def claims(self, files: ModelFiles) -> bool:
        return is_head(files)

    def read(self, plan: Plan, files: ModelFiles) -> DraftSpec:
        options = dict(vars(read_eagle(files, plan)))
        return DraftSpec("eagle3", 1, options.pop("layer"), options.pop("taps"), options)

    def load(self, plan: Plan, draft: DraftSpec, rank: Rank, target: Weights, spare_bytes: int | None) -> LoadedDraft:
        spec, config, kernels, max_len = eagle_spec(draft), plan.config, rank.kernels, plan.draft_max_len
        weights = load_eagle_weights(spec, plan, kernels, target)

        def start(rank: Rank, decoder: Decoder) -> HeadProposer:
            cache = KVCache(spec.layer, kernels, decoder.cache.blocks, decoder.cache.block_size)
            head = EagleHead(spec, weights, cache, kernels, max_len)
            return HeadProposer(head, decoder, max_len)

        return LoadedDraft(f"the EAGLE-3 head {config.speculative_config.model}", start, draft.taps)


def eagle_spec(draft: DraftSpec) -> EagleSpec:
    assert draft.model
    return EagleSpec(draft.model, draft.taps, **draft.options)
