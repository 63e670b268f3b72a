"""The errors that Veilmul raises."""


class VeilmulError(Exception):
    """The base of every error that Veilmul raises on purpose."""


class InputError(VeilmulError, ValueError):
    """An argument or a file was refused. Nothing is lost, and the client stays usable."""


class IntegrityError(VeilmulError):
    """A server's answer was wrong. The client has discarded its secrets and is closed."""


class UnavailableError(VeilmulError):
    """The server could not be reached, refused the call, or did not answer in time."""
