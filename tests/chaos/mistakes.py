"""Checks that a misconfigured newcomer or a bad request gets an error that names the cause."""

import contextlib
import re

import multiworld as mw

from chaos.node import OPTIONS, NoClearError

LOST_SHARDS = re.compile("shards .* are gone")


@contextlib.contextmanager
def refused(node, what, kind, pattern):
    """The block must raise a `kind` whose text matches `pattern`.

    Any other BrokenWorldError propagates, since an injected fault may have come first. So does the
    error for lost shards, which leave no state to compare with.
    """
    try:
        yield
    except Exception as error:
        if not (isinstance(error, kind) and re.search(pattern, str(error))):
            if isinstance(error, mw.BrokenWorldError) or LOST_SHARDS.search(str(error)):
                raise
            raise NoClearError(f"{what} got {error!r}") from error
    else:
        raise NoClearError(f"{what} got no error")
    node.history.write("refused", what=what)


def join_with_a_wrong_secret(node, name, store, size):
    with refused(node, "a wrong secret", mw.JoinError, "secret"):
        mw.join_world(name, store, initial_size=size, secret="wrong", **OPTIONS).destroy()
