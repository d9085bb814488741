"""The kinds of panel, and the frame that both dashboards share. A panel's queries are given by their legends."""

from collections.abc import Mapping, Sequence
from string import ascii_uppercase

from grafana_foundation_sdk.builders import bargauge, common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.builder import Builder
from grafana_foundation_sdk.cog.variants import Dataquery
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models import dashboard as models

from dashboards.queries import Queries

Panel = timeseries.Panel | stat.Panel | bargauge.Panel


def lines(title: str, description: str, unit: str, queries: Mapping[str, str]) -> timeseries.Panel:
    return (
        timeseries.Panel()
        .title(title)
        .description(description)
        .unit(unit)
        .min(0)
        .span(8)
        .height(8)
        .legend(common.VizLegendOptions().show_legend(True).placement(styles.LegendPlacement.BOTTOM))
        .tooltip(common.VizTooltipOptions().mode(styles.TooltipDisplayMode.MULTI))
        .targets(_targets(queries))
    )


def stacked(panel: timeseries.Panel) -> timeseries.Panel:
    return panel.stacking(common.StackingConfig().mode(styles.StackingMode.NORMAL)).fill_opacity(70)


def events(title: str, description: str, queries: Mapping[str, str]) -> timeseries.Panel:
    """One bar for each `$__interval`, which is long enough to hold a scrape."""
    panel = lines(title, description, "short", queries)
    return stacked(panel).draw_style(styles.GraphDrawStyle.BARS).decimals(0).interval("20s")


def figure(title: str, description: str, unit: str, query: str) -> stat.Panel:
    return (
        stat.Panel()
        .title(title)
        .description(description)
        .unit(unit)
        .decimals(2)
        .span(4)
        .height(4)
        .color_mode(styles.BigValueColorMode.NONE)
        .graph_mode(styles.BigValueGraphMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .targets(_targets({title: query}, instant=True))
    )


def shares(title: str, description: str, queries: Mapping[str, str]) -> bargauge.Panel:
    return (
        bargauge.Panel()
        .title(title)
        .description(description)
        .unit("percentunit")
        .min(0)
        .max(1)
        .span(8)
        .height(8)
        .orientation(styles.VizOrientation.VERTICAL)
        .color_scheme(dashboard.FieldColor().mode(models.FieldColorModeId.FIXED).fixed_color("green"))
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .targets(_targets(queries, instant=True))
    )


def new_dashboard(title: str, queries: Queries, panels: Sequence[Panel]) -> dashboard.Dashboard:
    source = styles.DataSourceRef("prometheus", "${datasource}")
    gauge = f"{queries.prefix}:num_requests_running"
    others = dashboard.DashboardLink("forerun").type(models.DashboardLinkType.DASHBOARDS).tags(["forerun"])
    others.build().placement = None  # type: ignore[assignment]  # the builder's default hides the link in a menu
    built = (
        dashboard.Dashboard(title)
        .uid(f"forerun-{title.lower()}")
        .tags(["forerun"])
        .time("now-30m", "now")
        .refresh("10s")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .link(others.include_vars(True).keep_time(True))
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
        .with_variable(_filter("model", f"label_values({gauge}, model_name)", source))
        .with_variable(_filter("replica", f'label_values({gauge}{{model_name=~"$model"}}, replica)', source))
    )
    for number, panel in enumerate(panels, 1):
        built.with_panel(panel.id(number).datasource(source))
    return built


def _filter(name: str, query: str, source: styles.DataSourceRef) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(name)
        .label(name.capitalize())
        .datasource(source)
        .query(query)
        .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(models.VariableSort.ALPHABETICAL_ASC)
        .multi(True)
        .include_all(True)
        .all_value(".*")  # takes in the replicas that start after the list was read
        .current(models.VariableOption(selected=True, text="All", value="$__all"))
    )


def _targets(queries: Mapping[str, str], instant: bool = False) -> list[Builder[Dataquery]]:
    targets: list[Builder[Dataquery]] = []
    for letter, (legend, query) in zip(ascii_uppercase, queries.items(), strict=False):
        target = prometheus.Dataquery().ref_id(letter).expr(query).legend_format(legend)
        targets.append(target.instant() if instant else target.range())
    return targets
