"""The dashboard that shows whether speculation pays."""

from grafana_foundation_sdk.builders.dashboard import Dashboard

from dashboards.panels import figure, lines, new_dashboard, shares, stacked
from dashboards.queries import Queries, ratio, total

_DRAFTS = "spec_decode_num_drafts_total"
_DRAFTED = "spec_decode_num_draft_tokens_total"
_ACCEPTED = "spec_decode_num_accepted_tokens_total"
_ROWS = "spec_decode_num_draft_rows_total"
_GENERATED = "generation_tokens_total"
_STEPS = "generation_steps_total"


def speculation(queries: Queries) -> Dashboard:
    rate = queries.rate
    drafts, drafted, accepted, rows, generated, steps = (
        queries.count(counter, "$__range") for counter in (_DRAFTS, _DRAFTED, _ACCEPTED, _ROWS, _GENERATED, _STEPS)
    )
    # A draft may be 300 tokens long, which is more bars than a panel holds.
    accepted_at = queries.count(
        "spec_decode_num_accepted_tokens_per_pos_total", "$__range", 'position=~"[0-9]|1[0-5]"', by="position"
    )
    speedup = queries.series("spec_decode_speedup")
    mean_speedup = ratio(total(f"{speedup} * {queries.rates(_GENERATED)}"), rate(_GENERATED))
    seconds = "step_seconds_total"
    panels = (
        figure(
            "Estimated speed-up now",
            "Against plain decoding, with each replica weighed by the tokens that it generates. Below 1 is a loss.",
            "suffix:×",
            mean_speedup,
        ).span(8),
        figure(
            "Overall acceptance rate",
            "Accepted over drafted tokens, in the whole time range.",
            "percentunit",
            ratio(accepted, drafted),
        ),
        figure(
            "Overall tokens a step",
            "What a request gains from a step, in the whole time range. Plain decoding gives 1.",
            "none",
            ratio(generated, steps),
        ),
        figure(
            "Overall draft length",
            "A draft's depth in tokens, in the whole time range.",
            "none",
            ratio(drafted, drafts),
        ),
        figure(
            "Overall draft rows",
            "The nodes of a draft that the target verified, in the whole time range. A chain has one for each level.",
            "none",
            ratio(rows, drafts),
        ),
        lines(
            "Acceptance rate",
            "Accepted over drafted tokens, of which a tree has one for each level. Where rows are cheap, deep drafts "
            "pay even at a low rate.",
            "percentunit",
            {"accepted": ratio(rate(_ACCEPTED), rate(_DRAFTED))},
        ).max(1),
        lines(
            "Acceptance rate by proposer",
            "A level counts for the proposer of its accepted node, or else of its node on the deepest branch. "
            "A proposer that drafts nothing draws nothing.",
            "percentunit",
            {"{{proposer}}": ratio(rate(_ACCEPTED, by="proposer"), rate(_DRAFTED, by="proposer"))},
        ).max(1),
        shares(
            "Acceptance rate by position",
            "The share of all drafts whose token at each of the first 16 positions was accepted, in the whole time "
            "range. A draft that is too short for a position counts against it.",
            # The share can only fall with the position, and the labels would sort as text.
            {"{{position}}": f"sort_desc({accepted_at} / on () group_left () ({drafts} > 0))"},
        ),
        lines(
            "Tokens a step",
            "What a request gains from a step. Each step commits its accepted draft tokens and one token more.",
            "none",
            {
                "all steps": ratio(rate(_GENERATED), rate(_STEPS)),
                "steps with a draft": f"1 + {ratio(rate(_ACCEPTED), rate(_DRAFTS))}",
            },
        ),
        lines(
            "Draft length",
            "A draft's depth in tokens, and how far it was right. Steps without a draft do not count.",
            "none",
            {"drafted": ratio(rate(_DRAFTED), rate(_DRAFTS)), "accepted": ratio(rate(_ACCEPTED), rate(_DRAFTS))},
        ),
        lines(
            "Draft rows",
            "The nodes of a draft that the target verified. Rows above the depth are second and later guesses.",
            "none",
            {"rows": ratio(rate(_ROWS), rate(_DRAFTS)), "depth": ratio(rate(_DRAFTED), rate(_DRAFTS))},
        ),
        lines(
            "Tree sizes",
            "Percentiles over drafts, estimated from buckets. A few long copies move the means, but not these.",
            "none",
            {
                f"{size} p{percent}": queries.percentile(f"spec_decode_tree_{size}", percent)
                for size in ("rows", "depth")
                for percent in (50, 90)
            },
        ),
        stacked(
            lines(
                "Draft tokens by proposer",
                "Draft tokens a second, one for each level of a tree.",
                "short",
                {"{{proposer}}": rate(_DRAFTED, by="proposer")},
            )
        ),
        stacked(
            lines(
                "Accepted tokens by proposer",
                "Tokens a second that each proposer spared the target a step for.",
                "short",
                {"{{proposer}}": rate(_ACCEPTED, by="proposer")},
            )
        ),
        lines(
            "Draft rows accepted",
            "Accepted tokens over verified draft rows. The rest is the work that speculation spends on wrong guesses.",
            "percentunit",
            {"accepted": ratio(rate(_ACCEPTED), rate(_ROWS))},
        ).max(1),
        lines(
            "Estimated speed-up",
            "Each replica's estimate against plain decoding, while it generates.",
            "suffix:×",
            {"{{replica}}": f"{speedup} and {queries.rates(_GENERATED)} > 0"},
        ),
        stacked(
            lines(
                "Where a step's time goes",
                "On a GPU, forward is only the launch, and the device's time falls in verify.",
                "percentunit",
                {"{{phase}}": f"{rate(seconds, by='phase')} / on () group_left () ({rate(seconds)} > 0)"},
            )
        ).max(1),
    )
    return new_dashboard("Speculation", queries, panels)
