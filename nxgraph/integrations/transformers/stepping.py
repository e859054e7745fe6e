"""The slow path: logits for one step at a time, from the engine's own cache."""

import contextlib
import weakref

import numpy as np
import torch

from nxgraph.engine.request import Request
from nxgraph.errors import Error
from nxgraph.integrations.transformers.source import LoadedModel


def unpadded(ids: torch.Tensor, mask: torch.Tensor | None) -> list[list[int]]:
    if mask is None:
        return ids.tolist()
    if mask.shape != ids.shape:
        raise Error(f"attention_mask has the shape {tuple(mask.shape)}, and the tokens {tuple(ids.shape)}")
    if ((mask != 0) & (mask != 1)).any():
        raise Error("attention_mask must hold only 0 and 1")
    return [row[real].tolist() for row, real in zip(ids.cpu(), mask.cpu() != 0, strict=True)]


class PagedCache:
    """Stands in for transformers' `Cache`. It holds the tokens so far, and per row a request to fork.

    The tokens alone decide a result. Pages only save work, so they can be given up at any time.
    """

    is_compileable, is_croppable = False, True

    def __init__(self, model: LoadedModel) -> None:
        self.model = model
        self.ids: torch.Tensor | None = None
        self._parents: dict[int, Request] = {}
        self._running = contextlib.ExitStack()  # It keeps the last step's requests, and so their pages.
        weakref.finalize(self, self._running.close)

    def __deepcopy__(self, _: object) -> "PagedCache":
        """transformers' way to share a prompt. The copy starts from these pages while they are kept."""
        twin = PagedCache(self.model)
        twin.ids, twin._parents = None if self.ids is None else self.ids.clone(), self._parents
        return twin

    def advance(self, ids: torch.Tensor, mask: torch.Tensor | None, last: int) -> torch.Tensor:
        """Add the columns `ids`, and return the logits of the `last` ones. `mask` covers every column so far.

        Padding has the logits of the real token before it, or zeros.
        """
        if self.ids is not None and len(self.ids) != len(ids):
            raise Error(f"the cache has {len(self.ids)} rows, and input_ids {len(ids)}")
        ids = ids.cpu().clone() if self.ids is None else torch.cat([self.ids, ids.cpu()], 1)
        rows = unpadded(ids, mask)
        counts = (np.ones(ids.shape, bool) if mask is None else mask.cpu().numpy() != 0).cumsum(1)[:, -last:]
        starts = np.maximum(counts[:, 0] - 1, 0).tolist()

        distinct: dict[tuple[int, ...], Request] = {}  # beams begin as copies of one prompt
        requests: dict[int, Request] = {}
        for n, (tokens, start) in enumerate(zip(rows, starts, strict=True)):
            if tokens and (key := (start, *tokens)) not in distinct:
                tokens, parent = self.model.encode(tokens), self._parents.get(n)
                distinct[key] = Request(tokens, reads="logits", read_from=start, parent=parent, keep=True)
            if tokens:
                requests[n] = distinct[key]
        self._compute(list(distinct.values()))

        results = {request: request.take_result() for request in distinct.values()}
        logits = np.zeros((len(rows), last, self.model.vocab_size), np.float32)
        for n, request in requests.items():
            for column in np.flatnonzero(counts[n]):
                logits[n, column] = results[request][counts[n, column] - 1 - starts[n]]
        self.ids, self._parents = ids, requests
        return torch.from_numpy(logits)

    def _compute(self, requests: list[Request]) -> None:
        with self._running.pop_all():  # The previous step's pages are freed after these have forked them.
            try:
                self._running.enter_context(self.model.engine.running(requests))
                for request in requests:
                    request.join()
            except BaseException:
                self.release()
                raise

    def release(self) -> None:
        """Free the pages. A later step finds them by prefix, or computes them again."""
        self._running.close()

    # The rest is what transformers calls.

    def reset(self) -> None:
        self.ids, self._parents = None, {}

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return 0 if self.ids is None else self.ids.shape[1]

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        if self.ids is not None:
            order, parents = beam_idx.tolist(), self._parents
            self.ids = self.ids[order]
            self._parents = {n: parents[source] for n, source in enumerate(order) if source in parents}

    def crop(self, tokens_to_remove: int) -> None:
        """A negative count drops that many columns; a positive one is the length to keep."""
        if self.ids is not None and tokens_to_remove:
            self.ids = self.ids[:, : int(tokens_to_remove)]

    def activate_past_recording(self, **_: object) -> None:
        """Going back needs no preparation."""
