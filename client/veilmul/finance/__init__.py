"""Finance workflows, pandas in and pandas out. They need Veilmul's [finance] extra.

Each takes `client=`: a level 3 `Client`, an `Offload` for more control, or None for plain NumPy.
"""

from veilmul.finance.autoregression import Forecast, forecast
from veilmul.finance.backtesting import Backtest, backtest, kupiec_test
from veilmul.finance.baskets import basket_options
from veilmul.finance.exposures import Exposures, factor_exposures
from veilmul.finance.files import read_covariance, read_positions, read_series
from veilmul.finance.market import Trajectories, bifurcation, simulate_market
from veilmul.finance.offload import Offload, Watcher
from veilmul.finance.regimes import MarketModel, linked_markets, read_market_model, read_starts
from veilmul.finance.risk import Risk, value_at_risk
from veilmul_common.tables import Spelling

__all__ = [
    "Backtest",
    "Exposures",
    "Forecast",
    "MarketModel",
    "Offload",
    "Risk",
    "Spelling",
    "Trajectories",
    "Watcher",
    "backtest",
    "basket_options",
    "bifurcation",
    "factor_exposures",
    "forecast",
    "kupiec_test",
    "linked_markets",
    "read_covariance",
    "read_market_model",
    "read_positions",
    "read_series",
    "read_starts",
    "simulate_market",
    "value_at_risk",
]
