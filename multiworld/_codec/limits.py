"""Size limits. Senders and receivers both check them, so they are part of the released formats."""

# For a payload's metadata and for a state's manifest: everything but the data of the tensors.
MAX_METADATA_BYTES = 2**28

# For payloads only.
MAX_BYTES = 2**33  # The default of a channel's `max_bytes`.
MAX_DEPTH = 64
MAX_VALUES = 2**20
MAX_TENSORS = 2**14
MAX_DIMENSIONS = 64


def check(what: str, amount: int, limit: int) -> None:
    if amount > limit:
        raise ValueError(f"the payload has too many {what}: {amount:,}, and the limit is {limit:,}")
