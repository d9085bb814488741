"""Drafts from a rounded copy of the target (`self`)."""

from collections.abc import Sequence

from engine.checkpoint.files import ModelFiles
from engine.drafting.interface import Context, DraftModel, LoadedDraft
from engine.drafting.proposers.model import ModelProposer, describe_cost
from engine.drafting.proposers.slots import TreeSlots
from engine.errors import StartupError
from engine.model.cache import Slots
from engine.model.decoder import Decoder
from engine.model.inputs import StateUse
from engine.model.weights import Weights, draft_bits, megabytes
from engine.plan import DraftSpec, Plan
from engine.ranks.rank import Rank


class SelfProposer(ModelProposer):
    """Runs on the target's KV cache. It writes only past what is computed, and verification overwrites that."""

    def _inherited(self, context: Context, valid: int) -> int:
        return context.computed

    def _kept(self, tree: TreeSlots, accepted: Sequence[int]) -> list[int]:
        return []

    def _state_use(self, context: Context, slots: Slots, start: int, end: int) -> StateUse:
        guessed = slots.guessed(context.seat)
        return StateUse(guessed if start > context.computed else context.state, ((end, guessed),))


class SelfLoader:
    noun = "the self draft"

    def claims(self, files: ModelFiles) -> bool:
        return True

    def read(self, plan: Plan, files: ModelFiles) -> DraftSpec:
        ranks = plan.config.tensor_parallel_size
        if plan.config.speculative_config.draft_tensor_parallel_size not in (None, ranks):
            raise StartupError("The self draft reads the target's KV on every rank; drop draft_tensor_parallel_size.")
        return DraftSpec("self", ranks)

    def load(self, plan: Plan, draft: DraftSpec, rank: Rank, target: Weights, spare_bytes: int | None) -> LoadedDraft:
        config = plan.config.speculative_config
        bits = draft_bits(config, auto=4)
        if config.method == "auto" and (reason := _why_not(plan, rank, target, bits, spare_bytes)):
            return LoadedDraft(f"no self draft, as {reason}")
        if bits is None or _is_as_narrow(plan, bits):
            return with_weights(plan, target, "the target itself, as it is (a draft token costs a whole step)")
        weights = target.quantized(rank.kernels, bits)
        return with_weights(plan, weights, f"the self draft (int{bits}, {describe_cost(weights, target)})")


def with_weights(plan: Plan, weights: Weights, summary: str = "") -> LoadedDraft:
    def start(rank: Rank, target: Decoder) -> DraftModel:
        max_len = min(plan.draft_max_len, target.max_model_len)
        return SelfProposer(rank.decoder(plan.target, weights, target.cache, max_len))

    return LoadedDraft(summary, start)


def _is_as_narrow(plan: Plan, bits: int | None) -> bool:
    """Whether the target cannot be rounded any further, to these bits."""
    if plan.target_bits is None:
        return plan.target.quantization is not None
    return bits is None or plan.target_bits <= bits


def _why_not(plan: Plan, rank: Rank, target: Weights, bits: int | None, spare_bytes: int | None) -> str | None:
    """Where nobody has asked for it."""
    if _is_as_narrow(plan, bits):
        return "the target is quantized already"
    if spare_bytes is None:
        return "on a GPU its memory goes to the KV cache unless the method is self"
    if bits is None:
        return None
    needed = target.quantized_bytes(rank.kernels, bits)
    needed, spare = max(rank.peers.exchange((needed, spare_bytes)), key=lambda each: each[0] - each[1])
    return f"it needs {megabytes(needed)} and {megabytes(max(0, spare))} are to spare" if needed > spare else None
