"""The bytes that each token adds to a text."""

import re
from typing import NamedTuple

from nxgraph.api.text.frozen_tokenizer import REPLACEMENT, FrozenTokenizer
from nxgraph.errors import Error

_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")


class Vocabulary(NamedTuple):
    """A token that has no text, such as a special one, has no bytes."""

    spellings: list[bytes]
    # The tokens that are spelt otherwise at the very start of a text, where SentencePiece drops a space.
    at_start: dict[int, str]


def read_vocabulary(tokenizer: FrozenTokenizer, size: int) -> Vocabulary:
    """Ask the tokenizer's own decoder about each of the model's `size` ids."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    if (backend := tokenizer.backend) is None:
        raise Error("constrained output needs a tokenizer from the tokenizers library, not one in Python")
    decode = backend.decoder.decode if backend.decoder else " ".join
    characters = bytes_to_unicode()  # type: ignore[no-untyped-call]
    byte_of = {character: byte for byte, character in characters.items()}
    is_byte_level = decode(["Ã©"]) == "é"
    vocabulary = Vocabulary([b""] * size, {})
    for token in filter(tokenizer.has_text, range(size)):
        piece = backend.id_to_token(token)
        text = decode(["a", piece])[1:]
        if REPLACEMENT in text and (byte := _BYTE_TOKEN.fullmatch(piece)):
            vocabulary.spellings[token] = bytes.fromhex(byte[1])
        elif REPLACEMENT in text and is_byte_level and set(piece) <= byte_of.keys():
            vocabulary.spellings[token] = bytes(byte_of[character] for character in piece)
        else:
            vocabulary.spellings[token] = text.encode()
        if (alone := decode([piece])) != text:
            vocabulary.at_start[token] = alone
    return vocabulary
