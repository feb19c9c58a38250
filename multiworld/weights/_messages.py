"""The messages on a connection. They are part of the format that `_record.FORMAT` numbers."""

import enum
import math
from typing import Any, NamedTuple

from multiworld.weights import _bitmaps

MAX_PIECES = 2**24  # Enough for 128 TiB.
DATA_TAG = 1  # Of the bytes after a PIECE. They bypass the channel, to be received in place.


class MessageType(enum.IntEnum):
    """The first item of a message, which is a tuple. The comments list the remaining items."""

    STATUS = 0  # A `Listing` for each release that the sender holds or is fetching.

    # Requests. They are answered in order, each with one of the replies.
    DESCRIBE = 1  # Release, the id of the layout that the sender knows.
    FETCH = 2  # Release, a bitmap of one piece, the base for deltas, whether it takes CUDA tensors.
    FETCH_ANY = 3  # The same with several pieces, of which a publisher picks one that it offers.

    # Replies.
    NOTHING = 4
    MANIFEST = 5  # Its text, and the layout's unless that is known.
    PIECE = 6  # Piece, its size. Its bytes follow with DATA_TAG.
    CUDA_PIECE = 7  # Piece, a tensor of its bytes.
    DELTAS = 8  # Piece, a chain.


class Listing(NamedTuple):
    """What a member has of one release."""

    id: str
    stamp: int
    age: float  # The seconds since the `publish` that the stamp stands for, or somewhat fewer.
    pieces: int  # How many the release has.
    holds: int  # A bitmap.
    offers: int  # A bitmap. A publisher leaves out the pieces that some subscriber has.

    @property
    def is_complete(self) -> bool:
        return self.holds == _bitmaps.full(self.pieces)

    @staticmethod
    def parse(fields: Any) -> "Listing":
        match fields:
            case (str(), int(stamp), float(age), int(pieces), int(holds), int(offers)) if (
                0 <= stamp < 2**63
                and 0 <= age < math.inf
                and 0 <= pieces <= MAX_PIECES
                and not (holds | offers) >> pieces
            ):
                return Listing(*fields)
        raise invalid_message(fields)


def invalid_message(message: object) -> ValueError:
    return ValueError(f"received an invalid message: {message!r:.200}")
