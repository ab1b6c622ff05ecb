"""The fraction of the recipe's search that is run on a table whose rounds are expensive."""

from quickwood.estimators.fit_context import FitContext

_MAX_CONFIG_COUNT = 3
# In units of one column's cost: the gradients, leaf values and margins of one output.
_OUTPUT_COST = 300
# The cost of a round up to which the full search is run, such as 26 classes and 80 columns.
_FULL_SEARCH_COST = 10_000


def compute_search_fraction(fit_context: FitContext) -> float:
    """Return a fraction in (0, 1] that is inversely proportional to the cost of a round per row.

    Every leaf has a histogram for each output and column, so that cost grows with their product.
    An `effort` above 1 raises the fraction in proportion.
    """
    round_cost = fit_context.output_count * (_OUTPUT_COST + len(fit_context.schema.names))
    return min(1.0, max(1.0, fit_context.effort) * _FULL_SEARCH_COST / round_cost)


def choose_config_count(fit_context: FitContext) -> int:
    """Return the maximum number of tree configs to evaluate."""
    return max(1, round(_MAX_CONFIG_COUNT * compute_search_fraction(fit_context)))
