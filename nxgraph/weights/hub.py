"""Fetching from the Hugging Face Hub. A cached model costs one request, which follows its branch."""

import contextlib
import functools
import glob
from collections.abc import Iterator, Sequence
from pathlib import Path

from huggingface_hub import errors, get_cached_repo_tree, hf_hub_download, snapshot_download
from huggingface_hub.utils.tqdm import are_progress_bars_disabled
from tqdm import tqdm

from nxgraph.errors import Error
from nxgraph.progress import progress_bar

_QUIET_SECONDS = 1


class _NoBar(tqdm):  # type: ignore[type-arg]
    __init__ = functools.partialmethod(tqdm.__init__, disable=True)


def snapshot(repository: str, revision: str | None) -> tuple[Path, set[str] | None]:
    """The cache's folder that now holds config.json, and the repository's files if they are known."""
    with _explained(repository, revision):
        folder = Path(hf_hub_download(repository, "config.json", revision=revision, tqdm_class=_NoBar)).parent
        if (names := _cached_listing(repository, folder.name)) is None:
            snapshot_download(
                repository, revision=folder.name, allow_patterns="config.json", tqdm_class=_NoBar
            )
            names = _cached_listing(repository, folder.name)
    return folder, names


def download(repository: str, folder: Path, names: Sequence[str]) -> None:
    """Add files to a snapshot's folder. Its name is the commit, so they all come from one."""
    patterns, show = [glob.escape(name) for name in names], not are_progress_bars_disabled()
    size = sum(f.size for f in get_cached_repo_tree(repository, revision=folder.name) if f.path in names)
    bar = progress_bar("Downloading", size, "B", delay=_QUIET_SECONDS, show=show)

    class Count(_NoBar):
        """The library counts bytes received, bytes written and files. Our one bar follows the furthest."""

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            bar.update(max(0, min(self.n, size) - bar.n))

    with bar, _explained(repository, folder.name):
        snapshot_download(repository, revision=folder.name, allow_patterns=patterns, tqdm_class=Count)


def _cached_listing(repository: str, commit: str) -> set[str] | None:
    try:
        return {file.path for file in get_cached_repo_tree(repository, revision=commit)}
    except errors.CachedRepoTreeNotFoundError:
        return None


@contextlib.contextmanager
def _explained(repository: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except errors.HFValidationError:
        raise Error(f"{repository!r} is neither a folder nor a Hub id such as 'owner/name'") from None
    except errors.GatedRepoError:
        raise Error(
            f"{repository} is gated: accept its terms on the Hub, then run `hf auth login` or set HF_TOKEN"
        ) from None
    except errors.RepositoryNotFoundError:
        raise Error(
            f"{repository} is neither a folder nor a model on the Hub: check its spelling, or, if it is "
            "private, run `hf auth login` or set HF_TOKEN"
        ) from None
    except errors.RevisionNotFoundError:
        raise Error(f"{repository} has no revision {revision!r}") from None
    except errors.RemoteEntryNotFoundError as error:
        raise Error(
            f"{repository} has no {error.response.url.path.rpartition('/')[2]}: nxgraph reads whole models "
            "as transformers saves them, not GGUF files or adapters"
        ) from None
    except errors.LocalEntryNotFoundError as error:
        raise Error(
            f"{repository} is not a folder, is not wholly in the Hub's cache, and cannot be fetched: "
            f"{error.__cause__ or error}"
        ) from None
    except Exception as error:  # the disk, a proxy, a broken transfer: they share no base class
        raise Error(f"cannot fetch {repository}: {error}") from error
