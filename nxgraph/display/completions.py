"""A batch of completions, as a table."""

from collections.abc import Sequence
from statistics import fmean

from nxgraph.api.completion import Completion
from nxgraph.display.markup import card, counted, note, passage, shortened, table

MOST_ROWS, _LAST_ROWS, _MOST_LETTERS = 20, 5, 300


def html(batch: Sequence[object]) -> str:
    finished = [item for item in batch if isinstance(item, Completion)]
    failed, unfinished = sum(isinstance(item, Exception) for item in batch), sum(x is None for x in batch)
    summary = [counted(sum(len(item.tokens) for item in finished), "token")]
    summary += [f"{failed:,} failed"] * bool(failed) + [f"{unfinished:,} unfinished"] * bool(unfinished)
    columns = ["", "Text", "Tokens", "Finish"] + ["Mean logprob"] * any(item.logprobs for item in finished)
    hidden = range(MOST_ROWS - _LAST_ROWS, len(batch) - _LAST_ROWS) if len(batch) > MOST_ROWS else range(0)
    rows = [[n, *_cells(item)][: len(columns)] for n, item in enumerate(batch) if n not in hidden]
    if hidden:
        rows.insert(hidden.start, ["…", note(f"{len(hidden):,} more"), *[""] * (len(columns) - 2)])
    return card(
        counted(len(batch), "completion"), ", ".join(summary), table(columns, rows, 2) if rows else ""
    )


def _cells(item: object) -> list[object]:
    if item is None:
        return ["", "", "unfinished", ""]
    if not isinstance(item, Completion):
        return [shortened(str(item), _MOST_LETTERS), "", "error" if isinstance(item, Exception) else "", ""]
    text = passage(shortened(item.text or " ".join(map(str, item.tokens)), _MOST_LETTERS))
    return [
        text,
        len(item.tokens),
        item.finish_reason,
        f"{fmean(item.logprobs):.2f}" if item.logprobs else "",
    ]
