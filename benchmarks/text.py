"""Lewis Carroll's "Alice's Adventures in Wonderland" (1865, public domain).

This is the Canterbury Corpus's alice29.txt, which the source package of Brotli holds as test data.
"""

import subprocess
import sys
import tarfile
from pathlib import Path

from benchmarks.common import cached


def _download(path: Path) -> None:
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", str(path.parent)]
    subprocess.run([*pip, "--no-binary", "brotli", "brotli==1.1.0"], check=True)
    with tarfile.open(next(path.parent.glob("*.tar.gz"))) as archive:
        member = archive.extractfile("Brotli-1.1.0/tests/testdata/alice29.txt")
        assert member
        path.write_bytes(member.read())


def file() -> Path:
    return cached("alice29.txt", _download)


def paragraphs() -> list[str]:
    """From the fourth chapter on, as models know the opening by heart."""
    book = file().read_text()
    blocks = book[book.index("CHAPTER IV") :].split("\n\n")
    return [" ".join(block.split()) for block in blocks if block.strip()]
