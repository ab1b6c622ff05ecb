"""The exception for invalid input."""


class InputError(ValueError):
    """Raised for data, a parameter or a file that Quickwood cannot use.

    The message names the cause. Any other exception type indicates a bug or a system failure.
    """
