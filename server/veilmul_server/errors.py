"""Why the server turns a request down."""

import grpc


class Refusal(Exception):
    """Ends one call with this status. The message goes to the client."""

    code = grpc.StatusCode.INVALID_ARGUMENT
    final = False


class Unauthenticated(Refusal):
    code = grpc.StatusCode.UNAUTHENTICATED


class NotFound(Refusal):
    code = grpc.StatusCode.NOT_FOUND


class Overloaded(Refusal):
    """Worth another try after a pause."""

    code = grpc.StatusCode.RESOURCE_EXHAUSTED


class OverQuota(Overloaded):
    """Waiting will not help."""

    final = True


class Unavailable(Refusal):
    """Part of the server is being replaced."""

    code = grpc.StatusCode.UNAVAILABLE


class Abandoned(Refusal):
    code = grpc.StatusCode.CANCELLED
