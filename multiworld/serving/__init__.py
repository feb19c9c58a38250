"""A pipeline of replicated stages that loses no request when a worker dies.

Each pair of a caller and a replica of the next stage is a world of its own, an *edge*. A caller
keeps each request until it is answered, so a death costs only that replica's edges, and what was on
them is sent to another. Answers go back the way that their requests came.
"""

from multiworld.serving._client import Client
from multiworld.serving._errors import DeadlineError, GivenUpError, ServingError, StageError
from multiworld.serving._serve import serve

__all__ = ["Client", "DeadlineError", "GivenUpError", "ServingError", "StageError", "serve"]
