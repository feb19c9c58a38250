"""A pipeline of replicated stages that loses no request when a worker dies.

A *caller* is a client or a worker that sends requests to the next stage. It has a *connection*, a
world of two, to each replica of that stage, so a death breaks only the dead replica's connections.
The caller keeps each request until it is answered, and retries it on another replica if its
connection breaks. Answers return over the connections that carried the request.

A *stream* is a request with many answers. It is retried in the same way, and continues at the first
item that its caller lacks. A *session* is a series of requests that all go to the same replica in
each stage.
"""

from multiworld.serving._blocking import BlockingClient
from multiworld.serving._client import Client
from multiworld.serving._errors import (
    DeadlineError,
    GivenUpError,
    ServingError,
    SessionLostError,
    StageError,
)
from multiworld.serving._function import session_state
from multiworld.serving._serve import serve

__all__ = [
    "BlockingClient",
    "Client",
    "DeadlineError",
    "GivenUpError",
    "ServingError",
    "SessionLostError",
    "StageError",
    "serve",
    "session_state",
]
