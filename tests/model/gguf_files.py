"""A tiny hybrid with an MTP head, as llama.cpp wrote it, and ways to damage it."""

from pathlib import Path

import gguf

TINY = Path(__file__).parents[1] / "data" / "gguf" / "tiny-Q4_K_M.gguf"


def offset_of(name, part=-1):
    """Where a part of a key's entry, or of a tensor's, starts in the file."""
    reader = gguf.GGUFReader(TINY)
    field = (reader.fields | {one.name: one.field for one in reader.tensors})[name]
    return int(field.offset) + sum(one.nbytes for one in field.parts[:part])


def with_number(offset, number, size=8):
    data = TINY.read_bytes()
    return data[:offset] + number.to_bytes(size, "little") + data[offset + size :]
