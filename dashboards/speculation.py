"""The dashboard that shows whether speculation pays."""

from grafana_foundation_sdk.builders.dashboard import Dashboard

from dashboards.panels import figure, lines, new_dashboard, shares, stacked
from dashboards.queries import Queries, ratio, total

_DRAFTS = "spec_decode_num_drafts_total"
_DRAFTED = "spec_decode_num_draft_tokens_total"
_ACCEPTED = "spec_decode_num_accepted_tokens_total"
_GENERATED = "generation_tokens_total"


def speculation(queries: Queries) -> Dashboard:
    rate = queries.rate
    drafts, drafted, accepted, generated = (
        queries.count(counter, "$__range") for counter in (_DRAFTS, _DRAFTED, _ACCEPTED, _GENERATED)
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
        ),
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
            ratio(generated, f"{generated} - {accepted}"),
        ),
        figure("Overall draft length", "Tokens a draft, in the whole time range.", "none", ratio(drafted, drafts)),
        lines(
            "Acceptance rate",
            "Accepted over drafted tokens. Where rows are cheap, long drafts pay even at a low rate.",
            "percentunit",
            {"accepted": ratio(rate(_ACCEPTED), rate(_DRAFTED))},
        ).max(1),
        lines(
            "Acceptance rate by proposer",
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
                "all steps": ratio(rate(_GENERATED), f"{rate(_GENERATED)} - {rate(_ACCEPTED)}"),
                "steps with a draft": f"1 + {ratio(rate(_ACCEPTED), rate(_DRAFTS))}",
            },
        ),
        lines(
            "Draft length",
            "Tokens a draft. Steps without a draft do not count.",
            "none",
            {"drafted": ratio(rate(_DRAFTED), rate(_DRAFTS)), "accepted": ratio(rate(_ACCEPTED), rate(_DRAFTS))},
        ),
        stacked(
            lines(
                "Draft tokens by proposer",
                "Draft tokens verified a second.",
                "short",
                {"{{proposer}}": rate(_DRAFTED, by="proposer")},
            )
        ),
        lines(
            "Estimated speed-up",
            "Each replica's estimate against plain decoding, while it generates.",
            "suffix:×",
            {"{{replica}}": f"{speedup} and {queries.rates(_GENERATED)} > 0"},
        ).span(12),
        stacked(
            lines(
                "Where a step's time goes",
                "On a GPU, forward is only the launch, and the device's time falls in verify.",
                "percentunit",
                {"{{phase}}": f"{rate(seconds, by='phase')} / on () group_left () ({rate(seconds)} > 0)"},
            )
        )
        .max(1)
        .span(12),
    )
    return new_dashboard("Speculation", queries, panels)
