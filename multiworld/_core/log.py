"""Where the core's log lines enter Python's logging.

The logger has no handler or level of its own. So warnings reach stderr until a program sets logging
up, and the rest is shown only on request.
"""

import logging

_logger = logging.getLogger("multiworld")


def relay(entry: tuple[int, str]) -> None:
    """The extension calls it on a background thread, with a level and a line."""
    level, line = entry
    _logger.log(level, "%s", line)
