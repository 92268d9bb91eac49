"""The errors that this package raises."""


class LowBitStateError(Exception):
    """Base class of every error that this package raises.

    Attributes:
        touched: Whether a failed `load` had begun to overwrite the model and the optimizer.
    """

    touched = False


class UnsupportedOptimizerError(LowBitStateError, TypeError):
    """The optimizer keeps state that cannot be carried through a checkpoint."""


class InvalidStateError(LowBitStateError, ValueError):
    """Saved state is damaged, or does not fit the optimizer that is asked to load it."""


class CheckpointError(LowBitStateError):
    """A checkpoint cannot be written, or is missing or damaged."""


class UnsupportedVersionError(LowBitStateError):
    """The installed release of another library lacks something that this package needs."""


class UnknownFormatError(CheckpointError):
    """A path does not lead to one checkpoint in a format that we read. It need not be damaged."""
