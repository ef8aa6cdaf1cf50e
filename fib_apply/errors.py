"""Exceptions that cross the package's layers."""


class UserError(Exception):
    """A mistake that the user can mend. The command line prints it on one line."""


class Declined(Exception):
    """This call must go to flashinfer. Raised before anything is written; the text says why."""


class DrawFailed(RuntimeError):
    """A solution failed to draw tokens. Falling back would set this rank apart from the others."""
