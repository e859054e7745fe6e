"""`nx.load` and `nx.from_config`: from a checkpoint, or from a config alone, to a model on its devices."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Unpack

from nxgraph.api import building, drafts, neuron
from nxgraph.api.model import Model
from nxgraph.api.options import LoadOptions, Source, check_options
from nxgraph.checkpoint.config import parse_config
from nxgraph.checkpoint.folder import Folder, read_json
from nxgraph.checkpoint.generation_config import from_model_config, load_generation_config
from nxgraph.checkpoint.tokenizer import load_tokenizer
from nxgraph.engine.engine import Engine
from nxgraph.errors import Error
from nxgraph.programs import memory
from nxgraph.util import keywords
from nxgraph.util.validation import whole_number


@keywords.documented(LoadOptions)
def load(source: Source, **options: Unpack[LoadOptions]) -> Model:
    """Load a model from a Hugging Face Hub id or a folder. docs/generation.md has each option's default."""
    return load_with_folder(source, options)[0]


def load_with_folder(source: Source, options: Mapping[str, Any]) -> tuple[Model, Folder]:
    """The model, and the folder that it came from."""
    options = check_options(options)
    folder = Folder.find(source, options["revision"])
    config = parse_config(folder.config)
    tokenizer = load_tokenizer(folder, config)
    generation_config = load_generation_config(folder, config, tokenizer)
    engine = _start_engine(source, config, folder, tokenizer, options)
    memory.loaded[engine] = str(source)
    return Model(str(source), engine, tokenizer, generation_config), folder


@keywords.documented(LoadOptions)
def from_config(config: Any, *, seed: int = 0, **options: Unpack[LoadOptions]) -> Model:
    """Make a model with random weights, which `seed` decides, and no tokenizer.

    `config` is a dict, a transformers config, a JSON file, a folder or a Hub id.
    """
    advice = "settings of the model itself belong in its config"
    keywords.require_known(LoadOptions, options, "from_config has no option", advice)
    options = check_options(options)
    source = config
    config = read_config(source, options["revision"])
    engine = _start_engine(source, config, whole_number("seed", seed, 0), None, options)
    memory.loaded[engine] = name = f"random {config.model_type}"
    return Model(name, engine, None, from_model_config(config))


def read_config(source: Any, revision: str | None = None) -> Any:
    """The checked config from a dict, a transformers config, a JSON file, a folder or a Hub id."""
    if revision is not None and (not isinstance(source, str | os.PathLike) or os.path.isfile(source)):
        raise Error(f"only a Hub id has a revision: leave out revision={revision!r:.80}")
    if isinstance(source, str | os.PathLike):
        file = os.path.expanduser(source)
        source = read_json(Path(file)) if os.path.isfile(file) else Folder.find(source, revision).config
    elif hasattr(source, "to_dict"):  # It leaves out a model type that transformers does not know.
        source = source.to_dict() | {"model_type": getattr(source, "model_type", None)}
    if not isinstance(source, Mapping):
        raise Error(f"a config is a dict, a transformers config, a folder or a Hub id, not {source!r:.80}")
    return parse_config(source)


def _start_engine(
    source: Any, config: Any, weights: building.WeightSource, tokenizer: Any, options: LoadOptions
) -> Engine:
    draft = drafts.find(options["draft"], tokenizer)
    if options["compiled"] is not None and isinstance(draft, drafts.DraftCheckpoint):
        raise Error('a draft model would need compiling: with compiled=, use draft="lookup"')
    with neuron.compiled_options(source, config, options) as options, contextlib.ExitStack() as on_failure:
        runner = building.build_runner(config, weights, options)
        on_failure.callback(runner.close)
        engine = Engine(drafts.build_core(draft, runner, options))
        on_failure.pop_all()
    return engine
