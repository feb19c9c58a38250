"""Size limits. Senders and receivers both check them, so they are part of the released formats."""

from multiworld._extension import C

MAX_METADATA_BYTES = 2**28  # Of a state's manifest: everything but the data of the tensors.
MAX_BYTES = C.MAX_PAYLOAD_BYTES  # A payload's other limits are in csrc/python/payload.h.
