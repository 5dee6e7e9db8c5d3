"""A damaged entry is a miss. So is a sound one whose payload is not an image's vectors."""

import torch

from deepinfer_core.api import Media
from deepinfer_core.engine.kv_transfer.entries import (
    pack_entry,
    pack_vectors,
    unpack_entry,
    with_vectors,
)
from tests.fuzz.guided import Target

NAME, IMAGE = "0" * 64, Media(start=0, length=2, digest=b"", data=None)
PAYLOADS = [pack_vectors(torch.ones(2, 4, dtype=kind)) for kind in (torch.bfloat16, torch.float32)]
ENTRIES_OF_PAYLOADS = [pack_entry(NAME, payload) for payload in PAYLOADS]
HEADER_BYTES, LENGTH_BYTES = len(pack_entry(NAME, memoryview(b""))), 8


def check(entry):
    if (payload := unpack_entry(NAME, entry)) is not None:
        assert pack_entry(NAME, payload) == entry

    # No fuzzer finds a checksum, so the payload is also tried as if it had the right one.
    payload = entry[HEADER_BYTES:]
    assert unpack_entry(NAME, pack_entry(NAME, memoryview(payload))) == payload
    # Likewise with the right length for its JSON.
    rest = payload[LENGTH_BYTES:]
    measured = len(rest.rpartition(b"}")[0] + b"}").to_bytes(LENGTH_BYTES, "little") + rest
    for each in payload, measured:
        vectors = with_vectors(IMAGE, memoryview(each)).vectors
        assert vectors is None or (vectors.dim() == 2 and len(vectors) == IMAGE.length)


WORDS = [
    "BOOL",
    "U8",
    "I8",
    "U16",
    "F16",
    "BF16",
    "U32",
    "F32",
    "F64",
    "C64",
    "I64",
    "U64",
    "F4",
    "F6_E2M3",
    "F8_E4M3",
    "F8_E8M0",
]
WORDS += ['"__metadata__":{},', "[]", "[0,0]", ",0", "4294967296", "18446744073709551615"]
ENTRIES = Target(check, ENTRIES_OF_PAYLOADS, WORDS)
