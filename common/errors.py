"""Errors that a user can act on, which the commands print without a traceback, and warnings."""


class SurvPFNError(ValueError):
    """The base class of every error that SurvPFN raises deliberately."""


class InputError(SurvPFNError):
    """A cohort, file or setting is invalid."""


class FormatError(SurvPFNError):
    """A SurvPFN file is corrupt, has another format, or was written by a newer release."""


class RunError(SurvPFNError):
    """A generation, training or evaluation run cannot continue."""


class UnsupportedTimeWarning(UserWarning):
    """A prediction was requested at a time when no training row was at risk."""


class UnseenLevelWarning(UserWarning):
    """A categorical column has levels for which the model has no effect."""
