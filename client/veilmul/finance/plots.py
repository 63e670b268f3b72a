"""A figure for each workflow's result."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from veilmul.finance.autoregression import Forecast
from veilmul.finance.backtesting import Backtest
from veilmul.finance.exposures import Exposures
from veilmul.finance.market import Trajectories
from veilmul.finance.risk import Risk
from veilmul_common.text import printable

_MOST_NAMES = 15
_MOST_PANELS = 4
_LONGEST_LABEL = 24
_DAYS_SHOWN = 20


def losses(risk: Risk, confidence: float) -> Figure:
    figure, (spread, parts) = _panels(2, width_ratios=(3, 2))
    low, high = np.quantile(risk.losses, (0.0002, 0.9998))
    spread.hist(
        risk.losses, 80, range=(min(low, risk.var), max(high, risk.es)), color="lightsteelblue"
    )
    for name, value, style in (("VaR", risk.var, "-"), ("ES", risk.es, "--")):
        label = f"{100 * confidence:g}% {name}"
        spread.axvline(value, color="firebrick", linestyle=style, label=label)
    spread.set(title="Simulated losses", xlabel="loss", ylabel="paths")
    spread.legend()
    largest = risk.contributions["var"].sort_values(key=abs).tail(_MOST_NAMES)
    _bars(parts, largest)
    parts.set(title="Largest contributions to VaR")
    for axes in (spread, parts):
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return figure


def exceptions(test: Backtest) -> Figure:
    figure, (axes,) = _panels(1)
    days, beyond = test.days, test.days[test.days["exception"]]
    axes.vlines(days.index, 0, days["loss"], color="lightsteelblue", label="loss")
    axes.plot(days.index, days["var"], color="black", label="value at risk")
    axes.plot(beyond.index, beyond["loss"], "o", color="firebrick", label="exception")
    axes.set(title=f"{test.exceptions} exceptions, {test.expected:.1f} expected", ylabel="loss")
    axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    figure.legend(loc="outside lower center", ncols=3)
    return figure


def option_prices(table: pd.DataFrame) -> Figure:
    figure, (axes,) = _panels(1)
    table = table.sort_index()
    for kind in ("call", "put"):
        axes.errorbar(table.index, table[kind], 2 * table["error"], marker="o", label=kind)
    axes.set(title="Basket options", xlabel="strike", ylabel="price")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(EngFormatter(sep=""))
    axes.legend(loc="upper center")
    return figure


def trajectories(run: Trajectories, thresholds: np.ndarray) -> Figure:
    figure = Figure(figsize=(9, 4.6), layout="constrained")
    indices, markets = figure.subplots(2, sharex=True)
    scenarios = run.states.to_numpy().reshape(-1, run.states.index.levshape[1], run.states.shape[1])
    indices.plot(scenarios[:2].mean(axis=2).T, linewidth=0.8)
    for threshold in thresholds:
        indices.axhline(threshold, color="grey", linestyle=":")
    indices.set(title="The first two scenarios, and the thresholds", ylabel="index")
    markets.plot(scenarios[0, :, :_MOST_NAMES], linewidth=0.8)
    markets.set(title="Markets in the first scenario", xlabel="step", ylabel="mispricing")
    return figure


def bifurcation_diagram(table: pd.DataFrame) -> Figure:
    figure, (axes,) = _panels(1)
    gains = np.repeat(table.index, table.shape[1])
    axes.plot(gains, table.to_numpy().ravel(), "k.", markersize=1.5, rasterized=True)
    axes.set(title="Where the index settles", xlabel="gain", ylabel="index")
    return figure


def betas(found: Exposures) -> Figure:
    """The best explained series, on the first factors."""
    shown = found.fit["r_squared"].fillna(0).sort_values().tail(_MOST_NAMES).index
    factors = found.betas.columns[:_MOST_PANELS]
    figure, panels = _panels(len(factors), sharey=True)
    for axes, factor in zip(panels, factors, strict=True):
        _bars(axes, found.betas.loc[shown, factor], 2 * found.errors.loc[shown, factor])
        axes.set_title(_label(factor), parse_math=False)
        axes.set(xlabel="beta ± 2 standard errors")
    return figure


def fans(found: Forecast, *, percent: bool) -> Figure:
    """The first series' latest values, and their forecasts."""
    names = found.mean.columns[:_MOST_PANELS]
    figure, panels = _panels(len(names))
    for axes, name in zip(panels, names, strict=True):
        latest = found.observed[name].tail(_DAYS_SHOWN)
        axes.plot(range(1 - len(latest), 1), latest, color="black", linewidth=0.8)
        axes.fill_between(found.mean.index, found.lower[name], found.upper[name], alpha=0.3)
        axes.plot(found.mean[name], marker=".")
        axes.set_title(_label(name), parse_math=False)
        axes.set(xlabel="days ahead")
        if percent:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def _panels(
    count: int, *, sharey: bool = False, width_ratios: tuple[int, ...] | None = None
) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    grid = figure.subplots(1, count, squeeze=False, sharey=sharey, width_ratios=width_ratios)
    return figure, list(grid[0])


def _bars(axes: Axes, values: pd.Series, errors: pd.Series | None = None) -> None:
    axes.barh(range(len(values)), values, xerr=errors, color="steelblue")
    axes.set_yticks(range(len(values)), [*map(_label, values.index)], parse_math=False)
    axes.axvline(0, color="black", linewidth=0.8)


def _label(name: object) -> str:
    text = printable(name)
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "…"
