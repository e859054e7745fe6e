"""A checkpoint's tokenizer."""

import codecs
import copy
import tempfile
from pathlib import Path
from typing import Any

from nxgraph.errors import Error
from nxgraph.weights.folder import MAX_INDEX_BYTES, Folder, check_readable, read_json
from nxgraph.weights.importing import import_transformers

_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
_OLD_VOCABULARIES = ("vocab.json", "merges.txt", "vocab.txt", "tokenizer.model", "spiece.model")


def load_tokenizer(folder: Folder, config: Any) -> Any:
    """None if the folder has none. The checkpoint's own code is never run."""
    vocabulary = ["tokenizer.json"] if "tokenizer.json" in folder else _OLD_VOCABULARIES
    if not any(name in folder for name in vocabulary):
        return None
    files = folder.fetch(*vocabulary, *_SETTINGS)
    for file in files:
        check_readable(file)
    config = copy.copy(config)
    config.name_or_path = str(folder)  # transformers picks the class of some models' tokenizers by their id
    try:
        if not any(map(_has_bom, files)):
            return _load(folder.path, config)
        # transformers rejects JSON with a byte order mark, and would put a template's into every prompt.
        with tempfile.TemporaryDirectory() as copies:
            for file in [*files, folder.path / "config.json"]:
                Path(copies, file.name).write_bytes(file.read_bytes().removeprefix(codecs.BOM_UTF8))
            return _load(Path(copies), config)
    except Exception as error:  # the tokenizers library raises plain Exception
        for file in files:  # the libraries do not say which file they could not parse
            if file.suffix == ".json":
                read_json(file, MAX_INDEX_BYTES)
        reason = "it needs the checkpoint's own code" if "trust_remote_code" in str(error) else repr(error)
        raise Error(f"cannot load the tokenizer of {folder}: {reason}") from None


def _has_bom(file: Path) -> bool:
    with file.open("rb") as opened:
        return opened.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8


def _load(path: Path, config: Any) -> Any:
    return import_transformers().AutoTokenizer.from_pretrained(
        path, config=config, trust_remote_code=False, local_files_only=True
    )


def require_same_tokens(draft: Any, target: Any) -> None:
    """Added tokens may differ, as tuning often renames the spare ones."""
    if draft is None or target is None:
        return
    added = {*draft.added_tokens_decoder, *target.added_tokens_decoder}
    ours, theirs = ({n: token for token, n in each.get_vocab().items()} for each in (draft, target))
    if differing := [n for n in {*ours, *theirs} - added if ours.get(n) != theirs.get(n)]:
        n = min(differing)
        raise Error(
            f"the draft model's tokenizer is not the model's: id {n} is {ours.get(n)!r} in the draft and "
            f"{theirs.get(n)!r} in the model"
        )
