"""Monte Carlo value at risk of a currency book, from the ECB's euro reference rates."""

import pandas as pd
from currency_converter import CURRENCY_FILE

import veilmul
from veilmul import finance

BOOK = pd.Series({"USD": 4e6, "GBP": 2.5e6, "JPY": -1.5e6, "CHF": 1e6, "SEK": -8e5, "AUD": 6e5})
PATHS = 10_000


def main() -> None:
    prices = 1 / finance.read_series(CURRENCY_FILE)  # the ECB quotes units for one euro
    with veilmul.local(level=3) as client:
        private = finance.value_at_risk(prices, BOOK, client=client, paths=PATHS, seed=0)
        stats = client.stats
    plain = finance.value_at_risk(prices, BOOK, client=None, paths=PATHS, seed=0)

    print(f"One-day 99% risk in euros on {prices.index[-1].date()}, from {PATHS:,} paths\n")
    print(f"{'':18}{'value at risk':>15}{'expected shortfall':>20}")
    for name, var, es in (
        ("Veilmul, level 3", private.var, private.es),
        ("plain NumPy", plain.var, plain.es),
        ("Monte Carlo error", private.var_error, private.es_error),
    ):
        print(f"{name:18}{var:15,.2f}{es:20,.2f}")
    print(f"\n{stats.products_checked:,} products checked")
    print(f"{stats.bytes_sent:,} bytes sent, {stats.bytes_received:,} received")


if __name__ == "__main__":
    main()
