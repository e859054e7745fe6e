"""10,000 mixed requests to `nxgraph serve`. None may be lost or wrong, and no page or memory may leak."""

import asyncio
import collections
import contextlib
import socket
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import aiohttp

import nxgraph as nx
from benchmarks import common, results
from benchmarks.serving import answers, clients, servers, small_model, workload
from benchmarks.serving.workload import Abandoned, Bad, Good
from benchmarks.tables import table

REQUESTS, CLIENTS = 10_000, 32
KV_TOKENS = 8192  # The cache fills early, and then evicts and preempts.
CLIENT_TIMEOUT = 3  # the seconds after which the server drops a stalled client
MAX_GROWTH = 0.02  # of resident memory, over the second half of the requests
_NEARLY_FULL = 32  # free pages, of 512. A request that ends frees its last page, so a few always are.
_READINGS = 40
_DRAIN_SECONDS = 30


class Load:
    """One run's clients, and what they saw."""

    def __init__(self, server: servers.Server, session: aiohttp.ClientSession, count: int) -> None:
        self._server, self._session, self._count = server, session, count
        self._numbers = iter(range(count))
        self.stalled = contextlib.ExitStack()  # their sockets
        self.sent = collections.Counter[str]()
        self.received: dict[int, answers.Answer] = {}
        self.lost: dict[int, str] = {}
        self.wrong: dict[int, str] = {}
        self.readings: list[dict[str, int]] = []

    async def client(self) -> None:
        for number in self._numbers:
            call = workload.call(number)
            self.sent[call.stage if isinstance(call, Abandoned) else type(call).__name__.lower()] += 1
            try:
                await self._make(number, call)
            except (aiohttp.ClientError, OSError) as error:
                self.lost[number] = repr(error)
            except (ValueError, LookupError, TypeError) as error:
                self.wrong[number] = repr(error)
            if number % max(1, self._count // _READINGS) == 0:
                await self.read(number)

    async def _make(self, number: int, call: Good | Bad | Abandoned) -> None:
        if isinstance(call, Abandoned):
            with contextlib.ExitStack() as leaving:
                owner = self.stalled if call.stage == "stalled" else leaving
                return await clients.advance(owner.enter_context(socket.socket()), self._server, call)
        status, body = await clients.send(self._session, call.post)
        if isinstance(call, Good) and status == 200:
            self.received[number] = answers.received(call, body)
        elif isinstance(call, Good) or status != call.status or not answers.is_openai_error(body):
            self.wrong[number] = f"status {status}: {body[:300]!r}"

    async def read(self, number: int) -> None:
        free = (await clients.metrics(self._session))("cache_pages", state="free")
        resident = self._server.process.memory_info().rss
        self.readings.append({"request": number, "free_pages": free, "resident": resident})

    async def drained(self) -> dict[str, int]:
        """What the server still holds once it has had time to drop the stalled clients."""
        deadline = time.monotonic() + _DRAIN_SECONDS
        while True:
            total = await clients.metrics(self._session)
            held = {"held_pages": total("cache_pages", state="held"), "queued": total("queue_choices")}
            if not any(held.values()) or time.monotonic() > deadline:
                return held | {
                    "aborted_choices": total("choices_total", finish_reason="aborted"),
                    "cached_tokens": total("tokens_total", kind="cached"),
                    "server_errors": total("responses_total", status="500"),
                }
            await asyncio.sleep(0.2)


async def _load(server: servers.Server, count: int, seconds: float) -> tuple[Load, dict[str, Any]]:
    async with clients.session(server) as session:
        load, start = Load(server, session, count), time.perf_counter()
        with load.stalled:
            try:
                await asyncio.wait_for(asyncio.gather(*(load.client() for _ in range(CLIENTS))), seconds)
            except TimeoutError:
                raise SystemExit(f"only {load.sent.total()} requests were sent in {seconds} s") from None
            spent = time.perf_counter() - start
            await load.read(count)
            return load, {"seconds": spent} | await load.drained()


def differences(folder: Path, received: dict[int, answers.Answer]) -> dict[int, str]:
    """The answers that differ from those of a model that reuses no prefix and has room for every request."""
    with (
        nx.load(folder, max_length=workload.MAX_LENGTH, prefix_reuse=False) as model,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        wanted = pool.map(lambda number: answers.expected(model, workload.call(number)), received)
        return {
            number: f"got {answer}, and the library {expected}"
            for (number, answer), expected in zip(received.items(), wanted, strict=True)
            if answer != expected
        }


def measure(count: int, seconds: float) -> results.Figures:
    options = [
        *("--max-length", workload.MAX_LENGTH, "--kv-tokens", KV_TOKENS),
        *("--max-body-bytes", workload.MAX_BODY_BYTES, "--client-timeout", CLIENT_TIMEOUT),
    ]
    # A process's first compile takes about 30 MiB for good. With an empty compile cache, that comes early.
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryDirectory() as cache:
        folder = small_model.write(Path(name))
        with servers.nxgraph(folder, *options, keys=workload.KEYS, cache=Path(cache)) as server:
            load, figures = asyncio.run(_load(server, count, seconds))
            log = server.log.read_text()
        wrong = load.wrong | differences(folder, load.received)
    readings = sorted(load.readings, key=lambda reading: reading["request"])
    return figures | {
        "sent": dict(load.sent),
        "lost": load.lost,
        "wrong": wrong,
        "readings": readings,
        "log": collections.Counter(log.splitlines()[1:]),  # The first line has its address.
    }


def _memory(figures: results.Figures) -> list[int]:
    """Resident bytes once the cache was full, halfway and at the end, or none if it filled later."""
    readings = figures["readings"]
    half = len(readings) // 2
    full = [each for each in readings[: half + 1] if each["free_pages"] <= _NEARLY_FULL]
    return [each["resident"] for each in (full[0], readings[half], readings[-1])] if full else []


def faults(figures: results.Figures) -> list[str]:
    found = [
        f"request {n} was {kind}: {why}" for kind in ("lost", "wrong") for n, why in figures[kind].items()
    ]
    found += [
        f"{name} is {figures[name]}" for name in ("held_pages", "queued", "server_errors") if figures[name]
    ]
    if not (memory := _memory(figures)):
        found.append("the cache was not full by halfway")
    elif (growth := memory[2] / memory[1] - 1) > MAX_GROWTH:
        found.append(f"resident memory grew by {growth:.1%} in the second half")
    return found


def render(folder: Path) -> str:
    rows = []
    if figures := results.load(folder, "endurance").get("small", {}).get("mixed"):
        sent = collections.Counter(figures["sent"])
        counts = {
            "requests": sent.total(),
            "compared with the library": sent["good"],
            "with bad input": sent["bad"],
            "clients that disconnect": sum(sent[stage] for stage in workload.STAGES) - sent["stalled"],
            "clients that stop reading": sent["stalled"],
            "requests lost": len(figures["lost"]),
            "responses that were wrong": len(figures["wrong"]),
            "pages still held at the end": figures["held_pages"],
        }
        rows = [[title, f"{count:,}"] for title, count in counts.items()]
        for when, size in zip(
            ("once the cache is full", "halfway", "at the end"), _memory(figures), strict=False
        ):
            rows.append([f"resident memory {when}", f"{size / 2**20:,.0f} MiB"])
    return table(["", "measured"], rows)


def main() -> None:
    parser = common.parser(__doc__, [])
    parser.add_argument("--requests", type=common.positive, default=REQUESTS, help="how many to send")
    parser.add_argument(
        "--seconds", type=common.positive, default=300, help="give up sending after this long"
    )
    options = parser.parse_args()
    figures = measure(options.requests, options.seconds)
    results.store(options.results, "endurance", "small", "mixed", figures, "fastapi", "uvicorn")
    print(render(options.results))
    if found := faults(figures):
        raise SystemExit("\n".join([*found[:10], "benchmarks.serving.workload.call(N) gives request N."]))


if __name__ == "__main__":
    main()
