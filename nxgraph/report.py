"""What `nx.check` found."""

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


@dataclass(frozen=True)
class Report:
    """Each list is in the model's order, and ends with "logits". `notes` say what was left unchecked."""

    model: str
    layers: list[Comparison]  # with the reference
    cached: list[Comparison]  # with one uncached pass
    sharded: list[Comparison]  # with one device
    tp: int
    notes: list[str] = field(default_factory=list)

    @property
    def sections(self) -> dict[str, list[Comparison]]:
        """The comparisons that were made, by title."""
        titled = {
            "against the reference": self.layers,
            "cached against uncached": self.cached,
            f"tp={self.tp} against tp=1": self.sharded,
        }
        return {title: comparisons for title, comparisons in titled.items() if comparisons}

    @property
    def first_departure(self) -> str | None:
        """The name of the first tensor that is out of tolerance."""
        return next((c.name for c in [*self.layers, *self.cached, *self.sharded] if not c.ok), None)

    @property
    def ok(self) -> bool:
        return self.first_departure is None

    def __bool__(self) -> bool:
        """So that `assert nx.check(...)` means what it says."""
        return self.ok

    def _repr_html_(self) -> str:
        from nxgraph.display.report import html

        return html(self)

    def __str__(self) -> str:
        lines = [f"{self.model}: {'ok' if self.ok else 'MISMATCH'}"]
        for title, comparisons in self.sections.items():
            failed = next((c for c in comparisons if not c.ok), None)
            shown = failed or comparisons[-1]
            verdict = f"{shown.name} departs first" if failed else "ok"
            measure = f"{'' if failed else 'logits '}error {shown.error:.1e}, tolerance {shown.tolerance:.1e}"
            lines.append(f"  {title}: {verdict} ({measure})")
        return "\n".join(lines + [f"  note: {note}" for note in self.notes])
