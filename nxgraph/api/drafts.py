"""From the `draft` option to the engine's drafter for speculative decoding."""

from typing import Any, Literal, NamedTuple, TypeAlias

from nxgraph.api import building
from nxgraph.api.options import LoadOptions, Source
from nxgraph.checkpoint.config import parse_config
from nxgraph.checkpoint.folder import Folder
from nxgraph.checkpoint.tokenizer import load_tokenizer, require_same_tokens
from nxgraph.engine.scheduler import Drafter
from nxgraph.engine.speculation import DraftModel, Lookup
from nxgraph.errors import Error
from nxgraph.programs.programs import Programs

# Without tokenizers to compare, two vocabularies may differ in size by this share, which counts as padding.
_MAX_PADDING = 0.1


class DraftCheckpoint(NamedTuple):
    folder: Folder
    config: Any
    tokenizers_match: bool  # False if either model has no tokenizer


Draft: TypeAlias = DraftCheckpoint | Literal["lookup"] | None


def find(source: Source | None, target_tokenizer: Any) -> Draft:
    """Read and check a draft model's config and tokenizer, before any weights load."""
    if source is None:
        return None
    if source == "lookup":
        return "lookup"
    folder = Folder.find(source)
    config = parse_config(folder.config)
    tokenizer = None if target_tokenizer is None else load_tokenizer(folder, config)
    if tokenizer is not None:
        require_same_tokens(tokenizer, target_tokenizer)
    return DraftCheckpoint(folder, config, tokenizer is not None)


def build_drafter(draft: Draft, target: Programs, options: LoadOptions) -> Drafter | None:
    """A draft model loads with the target model's options, apart from the sequence lengths."""
    if not isinstance(draft, DraftCheckpoint):
        return Lookup() if draft else None
    options = options | {"max_length": None, "buckets": None}
    runner = building.build_runner(draft.config, draft.folder, options, length_cap=target.limits.max_length)
    size, target_size = runner.programs.model.vocab_size, target.model.vocab_size
    if not draft.tokenizers_match and abs(size - target_size) > _MAX_PADDING * max(size, target_size):
        runner.close()
        raise Error(
            f"the draft model has {size} token ids and the model {target_size}: "
            "they must agree but for padding"
        )
    # The draft's cache shrinks to fit, whatever size the target's was given.
    return DraftModel(building.build_core(runner, None, options | {"kv_tokens": None}), target_size)
