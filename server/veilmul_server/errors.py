"""Why the server turns a request down."""

import grpc


class Refusal(Exception):
    """The error that ends one call with a status. Its message goes to the client."""

    code = grpc.StatusCode.INVALID_ARGUMENT
    final = False


class Unauthenticated(Refusal):
    """A refusal of a token that is missing, wrong or revoked."""

    code = grpc.StatusCode.UNAUTHENTICATED


class NotFound(Refusal):
    """A refusal to read or run a model, or a piece of one, that is not here."""

    code = grpc.StatusCode.NOT_FOUND


class Overloaded(Refusal):
    """A refusal that is worth another try after a pause."""

    code = grpc.StatusCode.RESOURCE_EXHAUSTED


class OverQuota(Overloaded):
    """A refusal for lack of room, which waiting will not cure."""

    final = True


class Unavailable(Refusal):
    """A refusal while part of the server is being replaced."""

    code = grpc.StatusCode.UNAVAILABLE


class Abandoned(Refusal):
    """The end of a task that its caller no longer wants."""

    code = grpc.StatusCode.CANCELLED
