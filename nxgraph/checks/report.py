"""What `nx.check` found."""

from collections.abc import Collection
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Comparison:
    """A tap, or the logits. `error` is |ours - theirs| / |theirs| at the token where that is largest."""

    name: str
    error: float
    tolerance: float

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance


def layer_of(name: str, taps: Collection[str]) -> str:
    """The tapped layer, such as `model.layers.0`, that holds the tap `name`, or else `name` itself."""
    parts = name.split(".")
    layers = (".".join(parts[: n + 1]) for n, part in enumerate(parts) if part.isdigit())
    return next((layer for layer in layers if layer in taps), name)


@dataclass
class Report:
    """What `nx.check` found. Print it for a summary. It is true if it is `ok`.

    Each list of comparisons is in the model's order, and ends with the logits. An entry has a tap's `name`,
    its relative `error` at the worst token, and a `tolerance`.

    `layers`, `cached` and `sharded` come from float32 runs. `doubts` say why the check cannot tell whether
    the model is right, and a report that has any is not ok.
    """

    model: str
    layers: list[Comparison]  # compared with the reference
    cached: list[Comparison]  # compared with one uncached pass
    sharded: list[Comparison]  # compared with one device
    tp: int
    notes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    loaded: list[Comparison] = field(default_factory=list)  # the model as loaded, against float32
    options: str = ""  # how it was loaded, such as "bfloat16 with int8 weights"

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def doubt(self, text: str) -> None:
        if text not in self.doubts:
            self.doubts.append(text)

    @property
    def sections(self) -> dict[str, list[Comparison]]:
        """The comparisons that were made, by title."""
        titled = {
            "against the reference": self.layers,
            "cached against uncached": self.cached,
            f"tp={self.tp} against tp=1": self.sharded,
            f"{self.options} against float32": self.loaded,
        }
        return {title: comparisons for title, comparisons in titled.items() if comparisons}

    @property
    def first_module(self) -> str | None:
        """The first tensor that is out of tolerance, such as `model.layers.0.mlp`."""
        return next((c.name for part in self.sections.values() for c in part if not c.ok), None)

    @property
    def first_departure(self) -> str | None:
        """The layer that holds `first_module`, or that module itself if it is in no tapped layer."""
        taps = {c.name for part in self.sections.values() for c in part}
        return None if self.first_module is None else layer_of(self.first_module, taps)

    @property
    def ok(self) -> bool:
        """Whether nothing departs, and nothing kept the check from telling."""
        return self.first_departure is None and not self.doubts

    @property
    def verdict(self) -> str:
        """The result in words: "ok", "MISMATCH" or "CANNOT TELL"."""
        return "ok" if self.ok else "CANNOT TELL" if self.first_departure is None else "MISMATCH"

    def __bool__(self) -> bool:
        """So that `assert nx.check(...)` means what it says."""
        return self.ok

    def _repr_html_(self) -> str:
        from nxgraph.display.report import html

        return html(self)

    def __str__(self) -> str:
        lines = [f"{self.model}: {self.verdict}"]
        for title, comparisons in self.sections.items():
            failed = next((c for c in comparisons if not c.ok), None)
            shown = failed or comparisons[-1]
            verdict = f"{shown.name} departs first" if failed else "nothing departs" if self.doubts else "ok"
            measure = f"{'' if failed else 'logits '}error {shown.error:.1e}, tolerance {shown.tolerance:.1e}"
            lines.append(f"  {title}: {verdict} ({measure})")
        lines += [f"  cannot tell: {doubt}" for doubt in self.doubts]
        return "\n".join(lines + [f"  note: {note}" for note in self.notes])
