"""Errors that the user can correct. Each message names the cause and the remedy."""


class QuantizeError(ValueError):
    """The base of them all."""


class ModelError(QuantizeError):
    """The model, or its file, cannot be read as asked."""


class DataError(QuantizeError):
    """The samples do not fit the model."""


class UnsupportedError(QuantizeError):
    """Part of the model cannot be made integer for the target."""


class ExportError(QuantizeError):
    """The file could not be written, or does not compute what was simulated."""
