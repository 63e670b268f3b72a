"""Monte Carlo value at risk of a currency book, from the ECB's euro reference rates."""

import numpy as np
import pandas as pd
from currency_converter import CURRENCY_FILE

import veilmul

BOOK = {"USD": 4e6, "GBP": 2.5e6, "JPY": -1.5e6, "CHF": 1e6, "SEK": -8e5, "AUD": 6e5}


def main() -> None:
    rates = pd.read_csv(CURRENCY_FILE, index_col="Date").sort_index()[list(BOOK)].tail(501)
    returns = -np.log(rates).diff().dropna().to_numpy()
    factor = np.linalg.cholesky(returns.T @ returns / len(returns))
    shocks = np.random.default_rng(0).standard_normal((10_000, len(BOOK)))
    with veilmul.local() as client:
        private = client.upload(factor, precision="standard", input_scale=1)(shocks)
        stats = client.stats
    for name, moves in (("Veilmul", private), ("NumPy", shocks @ factor.T)):
        losses = -np.expm1(moves) @ np.array(list(BOOK.values()))
        print(f"{name:8} 99% value at risk: {np.quantile(losses, 0.99):,.2f} EUR")
    print(f"{stats.products_checked:,} products checked")
    print(f"{stats.bytes_sent:,} bytes sent, {stats.bytes_received:,} received")


if __name__ == "__main__":
    main()
