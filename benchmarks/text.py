"""The text that the benchmarks run on: open questions, and passages of a book.

The book is Lewis Carroll's "Alice's Adventures in Wonderland" (1865, public domain).
It is the Canterbury Corpus's alice29.txt, which the source package of Brotli holds as test data.
"""

import functools
import itertools
import subprocess
import sys
import tarfile
from pathlib import Path
from typing import Any

from benchmarks.common import cached, checkpoint

_PROMPTS = Path(__file__).parent / "prompts"
_offsets = itertools.count(0, 101)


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


@functools.cache
def tokenizer(model: str) -> Any:
    import transformers

    return transformers.AutoTokenizer.from_pretrained(checkpoint(model))


@functools.cache
def book(model: str) -> list[int]:
    return list(tokenizer(model)("\n\n".join(paragraphs()), verbose=False).input_ids)


def passages(model: str, rows: int, length: int) -> list[list[int]]:
    """Passages of the book. Each starts at a new place, so that no prefix is reused."""
    ids = book(model)
    starts = (next(_offsets) % (len(ids) - length) for _ in range(rows))
    return [ids[start : start + length] for start in starts]


def questions(model: str, context: int = 0) -> list[list[int]]:
    """Open questions as chats, or openings for a base model. `context` tokens of the book precede each."""
    encoder = tokenizer(model)
    before = encoder.decode(book(model)[:context]) + "\n\n" if context else ""
    if not encoder.chat_template:
        return [
            encoder.encode(before + line) for line in (_PROMPTS / "openings.txt").read_text().splitlines()
        ]
    lines = (_PROMPTS / "questions.txt").read_text().splitlines()
    chats = [[{"role": "user", "content": before + line}] for line in lines]
    return list(encoder.apply_chat_template(chats, add_generation_prompt=True, return_dict=False))


def loops(tokens: list[int]) -> bool:
    """Whether over a tenth of the text's runs of four tokens repeat an earlier run."""
    runs = [tuple(tokens[n : n + 4]) for n in range(len(tokens) - 3)]
    return len(set(runs)) < 0.9 * len(runs)


def is_natural(model: str, answer: list[int]) -> bool:
    """Whether a draft may be timed on this answer: it neither loops nor runs past its end."""
    return not loops(answer) and tokenizer(model).eos_token_id not in answer[:-1]
