"""A SHA-256 checksum in the metadata of a safetensors file. Needs no torch.

It is the hash of the whole file, with zeros in place of the checksum's own digits.
"""

import hashlib
import re

from bidray_envs.errors import damaged
from bidray_envs.storage import Location

_KEY = "bidray_sha256"
_PLACEHOLDER = "0" * 64
PLACEHOLDER_METADATA = {_KEY: _PLACEHOLDER}

_CHECKSUM = re.compile(rb'"%b":"(.{64})"' % _KEY.encode(), re.DOTALL)


def insert_checksum(content: bytes) -> bytes:
    """Fill in the checksum of a file that was serialized with `PLACEHOLDER_METADATA`."""
    return content.replace(_PLACEHOLDER.encode(), hashlib.sha256(content).hexdigest().encode(), 1)


def read_verified_weights(file: Location, fallback_checksum: str | None = None) -> bytes:
    """The content of `file`, checked against its own checksum or, if it has none, the SHA-256 `fallback_checksum`."""
    content = file.read_bytes()
    hashed_content, expected_checksum = content, fallback_checksum
    header_end = min(8 + int.from_bytes(content[:8], "little"), len(content))
    if match := _CHECKSUM.search(content, 0, header_end):
        hashed_content = content.replace(match[1], _PLACEHOLDER.encode(), 1)
        expected_checksum = match[1].decode("latin-1")
    if expected_checksum and hashlib.sha256(hashed_content).hexdigest() != expected_checksum:
        raise damaged(str(file), "its content does not match its checksum")
    return content
