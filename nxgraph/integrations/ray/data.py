"""A Ray Data stage that turns a data set of prompts into completions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Unpack

import ray

from nxgraph.api import settings as generation_settings
from nxgraph.api.completion import Completion
from nxgraph.api.generation import Generation
from nxgraph.api.options import Source
from nxgraph.api.settings import Settings
from nxgraph.api.text.chat_template import variables_from
from nxgraph.errors import Error
from nxgraph.integrations.ray.rows import Columns
from nxgraph.integrations.ray.workers import Worker, WorkerOptions, require_healthy
from nxgraph.util import keywords
from nxgraph.util.validation import whole_number

if TYPE_CHECKING:
    import pyarrow as pa  # type: ignore[import-untyped]
    from ray.data import Dataset

# A worker takes several blocks at once, so that its batch stays full while a block waits for its longest row.
_BLOCKS_AT_ONCE = 4
_LEAST_BLOCK_ROWS = 64


class Keywords(WorkerOptions, Settings, total=False):
    """No option of `nx.load` has the name of a setting, so `generate` takes both."""


@keywords.documented(Keywords)
def generate(
    dataset: Dataset,
    source: Source,
    *,
    num_workers: int = 1,
    prompt_column: str | None = None,
    id_column: str = "id",
    setting_columns: Sequence[str] | None = None,
    output_prefix: str = "",
    **given: Unpack[Keywords],
) -> Dataset:
    """The data set with each row's completion, or its error, in new columns. It is lazy, like any stage.

    Each of `num_workers` actors loads `source`. A row's prompt is in `prompt_column`, or else in "prompt" or
    "messages". `setting_columns` names the settings that rows give themselves. With a `seed`, each row draws
    by its `id_column`. docs/cluster.md has the details.
    """
    from ray.data import ActorPoolStrategy, Dataset

    if not isinstance(dataset, Dataset):
        raise Error(f"generate takes a Ray data set, as from ray.data.from_items, not {dataset!r:.80}")
    keywords.require_known(Keywords, given, "unknown option or setting")
    settings = {name: value for name, value in keywords.select(Settings, given).items() if value is not None}
    _check_settings(settings, setting_columns)
    worker = Worker.of(source, given)
    if "adapter" in settings and settings["adapter"] not in list(worker.options["adapters"] or ()):
        raise Error(f"the model has no adapter {settings['adapter']!r:.80}: load it with adapters=")
    _require_a_free_cpu(whole_number("num_workers", num_workers, 1) * worker.actor_options["num_cpus"])
    pool = ActorPoolStrategy(
        size=num_workers,
        max_tasks_in_flight_per_actor=_BLOCKS_AT_ONCE,
        max_concurrent_calls_per_actor=_BLOCKS_AT_ONCE,
        enable_true_multi_threading=True,
    )
    # Ray gives each block to one worker, and a file is often one block.
    rows = max(_LEAST_BLOCK_ROWS, 2 * (worker.options["max_batch"] or 0))
    return dataset.repartition(target_num_rows_per_block=rows).map_batches(
        Generate,
        fn_constructor_args=(
            worker,
            Columns(prompt_column, id_column, setting_columns, output_prefix, settings),
        ),
        batch_size=rows,
        batch_format="pyarrow",
        compute=pool,
        udf_modifying_row_count=False,
        **worker.actor_options,
    )


def _check_settings(settings: Mapping[str, Any], setting_columns: Sequence[str] | None) -> None:
    if isinstance(setting_columns, str):
        raise Error(f"setting_columns is a list of names, as in [{setting_columns!r}]")
    keywords.require_known(Settings, setting_columns or (), "setting_columns has the unknown setting")
    if "taps" in [*settings, *(setting_columns or ())]:
        raise Error("the stage has no columns for taps: call model.generate in a stage of your own")
    if "seed" in settings:
        whole_number("seed", settings["seed"], 0)
    generation_settings.check(settings)
    variables_from(settings.get("tools"), settings.get("chat_template_kwargs"))


def _require_a_free_cpu(wanted: float) -> None:
    """Ray would wait for ever. A job that wants more CPUs than there are may yet get new nodes."""
    total = ray.cluster_resources().get("CPU", 0) if ray.is_initialized() else 0
    if wanted and total - 1 < wanted <= total:
        raise Error(
            f"the workers would take all {total:g} CPUs of the cluster, and Ray needs one to read and write "
            "the data: lower num_workers or num_cpus"
        )


class Generate:
    """The stage's actor. Ray calls it from several threads."""

    def __init__(self, worker: Worker, columns: Columns) -> None:
        self._model, self._columns = worker.load(), columns
        # The engine lets threads take turns. Blocks from several would all end together and empty the batch.
        self._submitter = ThreadPoolExecutor(1)

    def __call__(self, table: pa.Table) -> pa.Table:
        self._columns.check(table.column_names)
        started = list(self._submitter.map(self._start, self._columns.read(table)))
        outcomes = [item if isinstance(item, Error) else _finish(item) for item in started]
        require_healthy(self._model)  # A broken device must not pass for a block of bad rows.
        return self._columns.write(table, outcomes)

    def _start(self, row: Mapping[str, pa.Scalar]) -> Generation | Error:
        try:
            prompt, settings = self._columns.request(row)
            return self._model.submit(prompt, **settings)
        except Error as error:
            return error


def _finish(generation: Generation) -> Completion | Error:
    try:
        return generation.result()
    except Error as error:
        return error
