"""What misconfigured newcomers and bad requests have in common: each must get a clear error."""

import contextlib
import re

import multiworld as mw

from chaos.actor import OPTIONS, NoClearError


@contextlib.contextmanager
def refused(actor, what, kind, pattern):
    """The block must raise a `kind` whose text matches `pattern`.

    A BrokenWorldError of another kind passes through, since a fault may have come first.
    """
    try:
        yield
    except Exception as error:
        if not (isinstance(error, kind) and re.search(pattern, str(error))):
            if isinstance(error, mw.BrokenWorldError):
                raise
            raise NoClearError(f"{what} got {error!r}") from error
    else:
        raise NoClearError(f"{what} got no error")
    actor.history.write("refused", what=what)


def join_with_a_wrong_secret(actor, name, store, size):
    with refused(actor, "a wrong secret", mw.JoinError, "secret"):
        mw.join_world(name, store, initial_size=size, secret="wrong", **OPTIONS).destroy()
