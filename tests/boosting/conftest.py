import numpy as np
import pytest

from quickwood.boosting import Dataset


@pytest.fixture
def create_dataset():
    """A function that generates a regression dataset with nonlinear terms and interactions."""

    def generate_dataset(seed, row_count=3000, noise_std=0.5):
        rng = np.random.default_rng(seed)
        X = rng.uniform(-2, 2, (row_count, 4))
        x0, x1, x2, x3 = X.T
        signal = x0 + np.sin(3 * x0) - x1 + x2 * x3 / 2 + x0 * x2 / 4
        return Dataset(X, signal + noise_std * rng.normal(size=row_count))

    return generate_dataset
