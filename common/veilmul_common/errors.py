"""The errors that Veilmul raises."""


class VeilmulError(Exception):
    """The base of every error that Veilmul raises on purpose."""


class InputError(VeilmulError, ValueError):
    """The error for a refused argument or file. Nothing is lost; the client stays usable."""


class IntegrityError(VeilmulError):
    """The error for a wrong answer. The client has discarded its secrets and is closed."""


class UnavailableError(VeilmulError):
    """The error for a server that cannot be reached, refuses, or does not answer in time."""
