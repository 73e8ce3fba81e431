"""A line in a file that holds the digest of all the rest, and so shows that npulab wrote the file as it is.

It lies where the format lets readers pass over it, and stays with the file when that is moved or copied.
"""

import hashlib
import re
import struct
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Seal:
    wrapped: Callable[[bytes], bytes]
    tail: Callable[[bytes], int] = lambda _: 0
    """How many of the file's last bytes must stay its last."""

    def put_on(self, file: Path, purpose: str) -> None:
        content = file.read_bytes()
        place = len(content) - self.tail(content)
        file.write_bytes(content[:place] + self.wrapped(_digest_line(purpose, content)) + content[place:])

    def holds(self, file: Path, purpose: str) -> bool | None:
        """Whether the file is as it was when it was sealed, or None if it has no seal for this purpose."""
        content = file.read_bytes()
        if not (found := re.findall(re.escape(f"npulab {purpose}, sha256 ").encode() + rb"[0-9a-f]{64}", content)):
            return None
        return bool(_digest_line(purpose, content.replace(self.wrapped(found[-1]), b"", 1)) == found[-1])


def _digest_line(purpose: str, content: bytes) -> bytes:
    return f"npulab {purpose}, sha256 {hashlib.sha256(content).hexdigest()}".encode()


def _png_chunk(line: bytes) -> bytes:
    chunk = b"tEXtComment\0" + line
    return struct.pack(">I", len(chunk) - len(b"tEXt")) + chunk + struct.pack(">I", zlib.crc32(chunk))


IN_A_COMMENT = Seal(lambda line: b"# " + line + b"\n")
IN_HTML = Seal(lambda line: b"<!-- " + line + b" -->\n")
IN_PNG = Seal(_png_chunk, lambda _: 12)  # before the chunk that ends the image
IN_PARQUET = Seal(bytes, lambda content: int.from_bytes(content[-8:-4], "little") + 8)  # before the footer
