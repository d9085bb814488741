"""The length controller: the only place that decides how much to draft.

A step is expected to commit some tokens in some time. A row, a pass of the draft model or its catching up is
bought only if it raises the ratio of the two. A small share of time goes to probes of what looks unprofitable,
so that a wrong estimate does not last.
"""

from collections import deque
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from engine.drafting.cost import CostModel, NodeCost, Work
from engine.drafting.draft import Draft
from engine.drafting.tree import Node

_PROBE_SHARE = 0.003  # of the running time, for rows, and as much again for a draft model at rest
_EARLY_PROBES = 16  # beside experts only a very good draft model pays, so none would be tried on its prior
_BASELINE_STEPS = 300  # a plain step this often, or the cost of not drafting would be a guess
_CAUTION = 0.25  # an unsure row must pay by a margin: one that only just pays loses if the estimates are off
_LEAST_GAIN = 0.02  # expected tokens below which a row is not worth having, however cheap it looks
_LOOKAHEAD = 4  # draft tokens
_LONGEST_CHAIN = 8  # that is bought unseen
_SECOND_GUESS = 0.4  # how often a draft model's is right where its first is wrong
_LONG_RUNS = 8, 16, 32  # rows, over which the dear first ones of a model with experts may be repaid
_LIKELY_ANSWER = 128  # tokens, where nothing better is known
_ANSWERS_KEPT = 16
_CATCH_UP_ROWS = 1024  # a step, for a request that runs alone
_SHARED_CATCH_UP_ROWS = 16  # a step for each request where there are several, all of which wait meanwhile
_IDLE_SHARE = 0.01  # of the time, for proposing that does not pay
_LONGEST_PAUSE = 10  # steps
_PAUSE_A_STREAM = 2  # of guessing, where that is more: it takes time for each stream, and a GPU's step hardly does
_SPEEDUP_RETENTION = 0.98


class Prices(NamedTuple):
    """For one draft, in tokens: what the step would commit in the same time."""

    row: float = 0.0  # of the target, or what the weakest node that it could displace gains
    level: float = 0.0  # of drafting one level deeper
    model_row: float = 0.0
    model_pass: float = 0.0


class Guessing(NamedTuple):
    """The free proposers' part in a step."""

    seconds: float = 0.0  # that they take however few rows are bought
    share: float = 0.0  # of the draft tokens that are expected to be accepted


_NO_GUESSING = Guessing()


class LengthController:
    def __init__(self, adaptive: bool, experts: bool = False) -> None:
        self.adaptive = adaptive
        self.step_cost = CostModel(experts)
        self.model_cost = CostModel(experts)
        self.node_cost = NodeCost()
        self._experts = experts
        self._steps = 0
        self._next_baseline: dict[int, int] = {}  # by the batch size's power of two
        self._row_allowance = 0.0
        self._model_allowance = 0.0
        self._early_probes = _EARLY_PROBES if experts else 0
        self._guessing_debt = 0.0
        self.pause_fails = False  # the last step lost time to those who guess in spite of it
        self._proposing_debt = 0.0
        self._answer_lengths = deque([_LIKELY_ANSWER], _ANSWERS_KEPT)
        self._plain_seconds = self._real_seconds = 0.0
        self.begin_step([], 0, 0)

    @property
    def speedup(self) -> float:
        """Lately, the time that plain decoding would have taken over the time taken."""
        return self._plain_seconds / self._real_seconds if self._real_seconds else 1.0

    @property
    def has_budget(self) -> bool:
        return self._budget > 0

    @property
    def may_guess(self) -> bool:
        """Whether the free proposers may be asked for all requests."""
        return not self.adaptive or self._guessing_debt <= 0

    @property
    def least_reach(self) -> float:
        """A guess whose proposer gives it less than this will hardly be bought, even with others' backing."""
        return _LEAST_GAIN / 2 if self.adaptive else 0.0

    @property
    def model_rests(self) -> bool:
        return self._model_allowance > 0

    @property
    def catch_up_rows(self) -> int:
        """How much of their backlogs the draft model may read in this step."""
        streams = self._plain.rows
        return min(_SHARED_CATCH_UP_ROWS * streams, _CATCH_UP_ROWS) if streams > 1 else _CATCH_UP_ROWS

    def begin_step(
        self, positions: Sequence[int], prompt_rows: int, budget: int, prompts_compete: bool = False
    ) -> None:
        """`positions` are those of the decoding requests' last tokens, whether they may draft or not.

        While prompts compete, they fill every step, and a stream's token costs one row. No draft is cheaper than that.
        """
        self._plain = Work.of((position, 1) for position in positions)
        self._prompt_rows = prompt_rows
        baseline_due = self._steps >= self._next_baseline.get(len(positions).bit_length(), 0) and not prompt_rows
        resting = self.adaptive and (baseline_due or prompts_compete or self._proposing_debt > 0)
        self._whole_budget = 0 if resting else budget
        self._model_seconds = self._bought_seconds = self._probing = 0.0
        self._plain_step = max(self.step_cost.seconds(self._plain), 1e-9)
        self._model_share = self.model_cost.seconds(self._plain) / max(1, len(positions))
        self.reopen()

    def reopen(self) -> None:
        """Give back every row that was bought in this step. The draft model's passes are spent."""
        self._budget = self._whole_budget
        self._rows = self._plain.rows + self._prompt_rows
        self._probing = 0.0
        # Prompt rows cost the same with or without drafts, so they stay out of the ratio.
        self._tokens = float(self._plain.rows)
        self._seconds = self._plain_step + self._bought_seconds

    def buy_row(self, draft: Draft, parent: Node, chance: float) -> bool:
        gain = parent.reach * chance
        if not self.has_budget or (self.adaptive and gain < _LEAST_GAIN):
            return False
        seconds = self._row_seconds(draft)
        if self.adaptive:
            loss = max(0.0, (1 + _CAUTION * (1 - gain)) * seconds - gain / self._rate)
            if loss and self._rows_get_cheaper and self._best_run(draft, parent, chance, chance) > 0:
                loss = 0.0
            if self._probing + loss > self._row_allowance:
                return False
            self._probing += loss
        self._budget -= 1
        self._rows += 1
        self._tokens += gain
        self._seconds += seconds
        return True

    def prices(self, draft: Draft, pass_a_level: bool) -> Prices:
        weakest = draft.chosen[-1].reach if draft.chosen else 1.0
        is_full = draft.is_full or not self.has_budget
        if not self.adaptive:
            return Prices(weakest if is_full and (draft.branches or not draft.chosen) else 0.0)
        row = self._rate * self._row_seconds(draft)
        if is_full or (draft.branches and weakest < row):
            row = weakest
        model_pass = self._rate * self._model_share
        model_row = self._rate * self.model_cost.row_seconds(self._rows, draft.position)
        return Prices(row, model_pass * pass_a_level, max(model_row, _LEAST_GAIN), model_pass)

    def model_gain(self, draft: Draft, node: Node, prices: Prices) -> float:
        """Expected tokens from the model's guesses at a node over the free ones, with the tokens that could follow."""
        rate, hint, further = draft.model_rate, node.hint, prices.row + prices.level

        def worth(chance: float) -> float:
            if self.adaptive and self._rows_get_cheaper:
                return self._best_run(draft, node, chance, rate, prices.level / self._rate)
            reach = node.reach * chance
            total = max(0.0, reach - prices.row)
            for _ in range(1, min(_LOOKAHEAD, draft.most_depth - len(node.path))):
                if (reach := reach * rate) <= further:
                    break
                total += reach - further
            return total

        # Where copying is likely to be right, the text is easy for the model too.
        first = rate + (1 - rate) * rate * hint
        second = worth((1 - max(first, hint)) * _SECOND_GUESS * rate) if draft.branches else 0.0
        return worth(first) - worth(hint) + second

    def chain_depth(self, draft: Draft, prices: Prices) -> int:
        """How many tokens to draft before seeing any: each must be likely enough to repay its row and its pass."""
        if not self.adaptive:
            return draft.most_depth
        depths = range(2, min(draft.most_depth, _LONGEST_CHAIN) + 1)
        return 1 + sum(draft.model_rate**depth > max(prices.row + prices.level, _LEAST_GAIN) for depth in depths)

    def buy_model_passes(self, work: Work, passes: int, gain: float) -> bool:
        """`gain` has allowed for all passes but the first."""
        seconds = self.model_cost.seconds(work)
        if self.adaptive and gain <= self._rate * seconds:
            return False
        self._bought_seconds += passes * seconds
        return True

    def worth_catching_up(self, draft: Draft, backlog: int) -> bool:
        """Whether the model will save more on the rest of the answer than reading its backlog costs."""
        if not self.adaptive:
            return True
        context = draft.context
        so_far = len(context.tokens) - len(context.request.prompt)
        rests = [length - so_far for length in self._answer_lengths if length > so_far]
        to_come = min(context.remaining, max(so_far, fmean(rests) if rests else _LIKELY_ANSWER))
        return self._backlog_seconds(draft, backlog) < to_come * self._saving(draft.model_rate)

    def buy_model_probe(self, draft: Draft, backlog: int) -> bool:
        seconds = self._backlog_seconds(draft, backlog)
        early = self._early_probes > 0 and seconds < self._plain_step
        if not self.adaptive or (seconds > self._model_allowance and not early):
            return False
        self._early_probes -= early
        self._model_allowance = 0.0
        return True

    def record_model_passes(self, work: Work, seconds: float, passes: int = 1) -> None:
        self.model_cost.record(work, seconds / passes)
        self._model_seconds += seconds

    def record_answer(self, length: int, ended_by_itself: bool) -> None:
        self._answer_lengths.append(length if ended_by_itself else max(length, _LIKELY_ANSWER))

    def end_step(
        self, work: Work, seconds: float, proposing: float, committed: int, guessing: Guessing = _NO_GUESSING
    ) -> None:
        """`seconds` is the whole step's. `proposing` is a part of it, and includes the draft model's passes."""
        drafted = work.rows > self._plain.rows + self._prompt_rows or self._model_seconds > 0
        self.step_cost.record(work, seconds - proposing)
        if drafted:
            self.node_cost.record(work.rows - self._prompt_rows, proposing - self._model_seconds - guessing.seconds)
        elif self._whole_budget and self.may_guess:
            self.node_cost.fade()
        self._settle_debts(_IDLE_SHARE * seconds, None if drafted else proposing, guessing)
        self._steps += 1
        earned = _PROBE_SHARE * seconds
        self._row_allowance = min(self._row_allowance - self._probing + earned, seconds)
        self._model_allowance = 0.0 if self._model_seconds else self._model_allowance + earned
        if self._plain.rows and not self._prompt_rows:
            if not drafted:
                self._next_baseline[self._plain.rows.bit_length()] = self._steps + _BASELINE_STEPS
            plain = self._plain_step * committed / self._plain.rows if drafted else seconds - proposing
            self._plain_seconds = self._plain_seconds * _SPEEDUP_RETENTION + plain
            self._real_seconds = self._real_seconds * _SPEEDUP_RETENTION + seconds

    @property
    def _rate(self) -> float:
        return self._tokens / self._seconds

    @property
    def _rows_get_cheaper(self) -> bool:
        return self._experts and self._rows < _LONG_RUNS[-1]

    def _settle_debts(self, allowed: float, in_vain: float | None, guessing: Guessing) -> None:
        """All proposing pauses after a step that bought nothing, and guessing also while its drafts do not repay it."""
        # A step that pauses adds nothing. Where steps are quick, even its proposing exceeds the share.
        debt = 0.0 if in_vain is None else (self._proposing_debt or in_vain) - allowed
        self._proposing_debt = min(max(debt, 0.0), _LONGEST_PAUSE * allowed)
        saved = max(0.0, self._tokens / max(1, self._plain.rows) * self._plain_step - self._seconds)
        loss = guessing.seconds - guessing.share * saved - allowed
        debt, self.pause_fails = self._guessing_debt + loss, loss > 0 and not self.may_guess
        most = max(_LONGEST_PAUSE, _PAUSE_A_STREAM * self._plain.rows) * allowed
        self._guessing_debt = min(max(debt, -most), most)

    def _row_seconds(self, draft: Draft, further: int = 0) -> float:
        return self.step_cost.row_seconds(self._rows + further, draft.position) + self.node_cost.seconds

    def _best_run(self, draft: Draft, parent: Node, first: float, later: float, guess_seconds: float = 0.0) -> float:
        """The most tokens that a run of rows gains over its time's worth, from the chances of its first and rest."""
        reach, profit, best = parent.reach * first, self._rate * guess_seconds, 0.0  # the first guess is paid for
        for further in range(min(draft.most_depth - len(parent.path), self._budget, _LONG_RUNS[-1])):
            if reach < _LEAST_GAIN:
                break
            row = self._row_seconds(draft, further)
            profit += reach - self._rate * ((1 + _CAUTION * (1 - reach)) * row + guess_seconds)
            reach, best = reach * later, max(best, profit)
        return best

    def _backlog_seconds(self, draft: Draft, backlog: int) -> float:
        return self.model_cost.seconds(Work.of([(draft.position - backlog, backlog)]))

    def _saving(self, rate: float) -> float:
        """Seconds saved on a token if this whole batch drafted the best fixed number of tokens at `rate`."""
        rows, context, pairs = self._plain
        best = self._plain_step
        for length in (*range(1, _LOOKAHEAD + 1), *(_LONG_RUNS if self._rows_get_cheaper else ())):
            tokens = sum(rate**depth for depth in range(length + 1))
            verifying = self.step_cost.seconds(Work(rows * (length + 1), context, pairs * (length + 1)))
            best = min(best, (verifying + length * rows * (self._model_share + self.node_cost.seconds)) / tokens)
        return (self._plain_step - best) / rows
