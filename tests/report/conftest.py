import matplotlib
import numpy as np
import pandas as pd
import pytest

import quickwood as qw

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    from matplotlib import pyplot

    pyplot.close("all")


@pytest.fixture(scope="session")
def homes():
    """A table with price = 9 + 2 * size + 5 * (city == "Lima"), and higher noise for Pune."""
    rng, row_count = np.random.default_rng(0), 4000
    table = pd.DataFrame(
        {
            "size": np.where(rng.random(row_count) < 0.05, np.nan, rng.random(row_count)),
            "city": rng.choice(["Oslo", "Lima", "Pune", "Kyiv", "Graz"], row_count),
            "extras": rng.choice(["pool|yard", "yard", "lift"], row_count),
            "built": pd.to_datetime(rng.integers(0, 10**9, row_count), unit="s"),
        }
    )
    noise = rng.normal(0, np.where(table.city == "Pune", 1, 0.1))
    return table.assign(price=9 + 2 * table["size"].fillna(0) + 5 * (table.city == "Lima") + noise)


@pytest.fixture(scope="session")
def price_model(homes):
    model = qw.QuickwoodRegressor(preset="lightgbm", n_estimators=60, max_leaves=6, n_jobs=1)
    return model.fit(homes[:3000], "price", eval_set=(homes[3000:], "price"))
