"""The comparisons of a check, and their tolerances."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from nxgraph.api.model import Model
from nxgraph.checks import thresholds, twins
from nxgraph.checks.distances import distance, is_finite
from nxgraph.checks.prompts import Prompts
from nxgraph.checks.references import and_more, torch_side
from nxgraph.checks.report import Comparison, Report, layer_of
from nxgraph.errors import Error
from nxgraph.graph.dtypes import Array, float32

Taps: TypeAlias = Mapping[str, Array]

# No fixed bound fits both a tiny model, where the wrong GELU errs by 1e-4, and pythia-70m, where rounding
# alone errs by more. So a tolerance is this many times what jitter of rounding's size does to the reference.
_MARGIN, _NARROW_MARGIN = 16, 4
_JITTERED_RUNS = 2
_UNMEASURED_TOLERANCE = 1e-3
# A wider tolerance than this would let real mistakes through. A layer may be noisier than the logits.
_WIDEST_LOGITS, _WIDEST_LAYER, _NARROW_WIDEST = 0.01, 0.1, 0.3
_FEWEST_DISTINCT_TOKENS = 3


class Checker:
    """Makes comparisons, and keeps the worst result of each in the report."""

    def __init__(self, model: Model, prompts: Prompts, report: Report) -> None:
        self.model, self.prompts, self.report = model, prompts, report

    def compare(self, config: Any, reference: Any, lengths: Sequence[int], changes: str = "") -> None:
        """Compare float32 twins with this config on prompts of these lengths, until something departs."""
        report, runs = self.report, []
        if len(set(self.prompts.first(lengths[-1]))) < _FEWEST_DISTINCT_TOKENS:
            report.doubt("too few different tokens fit in the model's context to test attention")
        with twins.twin(self.model, config, 1, lengths[-1]) as twin:
            for tokens in map(self.prompts.first, lengths):
                whole = twin.taps(tokens)
                tolerances = self._against_reference(reference, tokens, whole)
                if broken := [name for name, x in whole.items() if not is_finite(x)]:
                    report.note(f"{broken[0]} is not finite, so the cache and sharding were not checked")
                    if report.first_departure is None:
                        _keep_worst(report.layers, [Comparison(broken[0], math.inf, tolerances[broken[0]])])
                    return
                cached = self._cached_logits(twin, tokens)
                error = distance(cached, whole["logits"])
                _keep_worst(report.cached, [Comparison("logits", error, tolerances["logits"])])
                runs.append((tokens, whole, cached, tolerances))
                if report.first_departure:
                    break
        if report.tp > 1:
            try:
                with twins.twin(self.model, config, report.tp, lengths[-1]) as twin:
                    for run in runs:
                        self._against_one_device(twin, *run)
            except Error as error:
                report.note(f"the model fails at tp={report.tp}: {error}")
                _keep_worst(report.sharded, [Comparison("logits", math.inf, tolerances["logits"])])
        if report.first_departure and (changes or len(tokens) != self.prompts.length):
            report.note(
                f"the mismatch shows within {len(tokens)} tokens{f', with {changes}' if changes else ''}"
            )

    def compare_loaded(self, reference: Any) -> None:
        """Compare the model, with its own type, weight format and backend, with its float32 twin."""
        model, report, traced = self.model, self.report, self.model.programs.model
        rounding, manifest = twins.rounding(model), traced.manifest
        report.options = model.dtype + (f" with {manifest.format.name} weights" if manifest.format else "")
        report.options += "" if model.backend == "cpu" else f" on {model.backend}"
        length = self.prompts.length
        if manifest.dtype != float32:  # A 16-bit type holds positions exactly only up to some length.
            exact = int(2 / float(np.spacing(manifest.dtype.type(1))))
            if exact <= thresholds.farthest(traced):
                length = max(length, exact + 2 * thresholds.OVERSHOOT)
            elif exact < model.max_length:
                report.note(f"{model.dtype} was compared on {length} tokens only")
        tokens = self.prompts.first(min(length, model.max_length))
        with twins.twin(model, model.config, 1, len(tokens)) as twin:
            whole = twin.taps(tokens)
        ours = model.taps(tokens)
        # Rounding sends a few tokens to other experts. So with a router, the typical token is compared.
        routes = reference is None or torch_side().observe(reference, tokens[:3]).routes
        _, noise = self._measure(reference, tokens, whole, rounding, 0.75 if routes else 1)
        margin = _MARGIN if rounding == twins.FLOAT32_ROUNDING else _NARROW_MARGIN
        loosest = max(noise.values(), default=1)
        pairs = [(name, name, ours.get(name)) for name in whole]
        found = []
        for name, tap, x in [*pairs, ("cached logits", "logits", self._cached_logits(model, tokens))]:
            error = distance(x, whole[tap], 0.5 if routes else 1)
            tolerance = margin * noise.get(tap, loosest)
            if error <= _NARROW_WIDEST:
                tolerance = min(tolerance, _NARROW_WIDEST)
            elif error <= tolerance and layer_of(tap, whole) == tap:
                report.doubt(f"{report.options} is too coarse for this model to tell rounding from a mistake")
            found.append(Comparison(name, error, tolerance))
        report.loaded += _decisive(found)
        if broken := [name for name, x in ours.items() if not is_finite(x)]:
            report.note(f"{broken[0]} is not finite in {report.options}")

    def _measure(
        self, reference: Any, tokens: list[int], ours: Taps, rounding: float, quantile: float = 1
    ) -> tuple[Taps, dict[str, float]]:
        """The reference's taps, and how far jitter of rounding's size moves each of them."""
        if reference is None:
            return {}, {}
        run = torch_side().run
        try:
            theirs: Taps = run(reference, tokens, ours)
        except Error as error:
            self.report.doubt(str(error))
            return {}, {}
        if broken := [name for name, x in theirs.items() if not is_finite(x)]:
            self.report.doubt(f"the reference's {broken[0]} is not finite")
            return {}, {}
        noise = dict.fromkeys(theirs, rounding)
        for seed in range(_JITTERED_RUNS):
            for name, x in run(reference, tokens, ours, rounding, seed).items():
                if name in theirs and x.size == theirs[name].size == ours[name].size:
                    moved = distance(x.reshape(ours[name].shape), theirs[name], quantile)
                    noise[name] = max(noise[name], moved)
        return theirs, noise

    def _against_reference(self, reference: Any, tokens: list[int], ours: Taps) -> dict[str, float]:
        """Returns each tap's tolerance for the comparisons that follow."""
        report = self.report
        theirs, noise = self._measure(reference, tokens, ours, twins.FLOAT32_ROUNDING)
        if not theirs:
            return dict.fromkeys(ours, _UNMEASURED_TOLERANCE)
        if unmatched := [name for name in ours if name not in theirs]:
            report.note(f"no module of the reference ran under the name of {and_more(unmatched)}")
        found = []
        for name, x in ours.items():
            if name in theirs:
                found.append(Comparison(name, distance(x, theirs[name]), _MARGIN * noise[name]))
                if x.size != theirs[name].size:
                    report.note(f"{name} is {list(x.shape)}, but {list(theirs[name].shape)} in the reference")
        decisive = _decisive(found)
        if unlike := [c.name for c in found if c not in decisive]:
            report.note(f"{and_more(unlike)} differs from the reference's module, but its layer agrees")
        found = decisive
        _keep_worst(report.layers, found)
        widest = dict.fromkeys(ours, _WIDEST_LAYER) | {"logits": _WIDEST_LOGITS}
        if vague := [
            c.name for c in found if c.tolerance > widest[c.name] and layer_of(c.name, theirs) == c.name
        ]:
            report.doubt(
                f"rounding alone moves the reference's {vague[0]} so far that a mistake could hide: "
                "pass a float32 reference, or another prompt"
            )
        if not theirs["logits"].any():
            report.doubt("the reference's logits are all zero, so they show no mistake")
        # A function that departs from the reference may be more sensitive to rounding than it is.
        least = 0 if all(c.ok for c in found) else _UNMEASURED_TOLERANCE
        loosest = max(noise.values())
        return {name: max(least, _MARGIN * noise.get(name, loosest)) for name in ours}

    def _against_one_device(
        self, twin: Model, tokens: list[int], whole: Taps, cached: Array | None, tolerances: dict[str, float]
    ) -> None:
        """Each pass is compared with the same pass on one device, so that only sharding differs."""
        sharded = twin.taps(tokens)
        errors = {name: distance(sharded.get(name), x) for name, x in whole.items()}
        if cached is not None:
            errors["logits"] = max(errors["logits"], distance(self._cached_logits(twin, tokens), cached))
        found = [Comparison(name, errors[name], tolerances[name]) for name in whole]
        _keep_worst(self.report.sharded, _decisive(found))

    def _cached_logits(self, model: Model, tokens: list[int]) -> Array | None:
        try:
            return twins.cached_logits(model, tokens)
        except Error as error:
            self.report.note(f"the cached pass at tp={model.tp} in {model.dtype} failed: {error}")
            return None


def _decisive(found: Sequence[Comparison]) -> list[Comparison]:
    """Leave out a part of a layer that departs while the layer agrees.

    The reference's module may do more than the tap, such as add the residual, so the layer decides.
    """
    agrees = {c.name: c.ok for c in found}
    return [c for c in found if c.ok or not agrees[layer_of(c.name, agrees)]]


def _keep_worst(kept: list[Comparison], new: Sequence[Comparison]) -> None:
    worst = {c.name: c for c in kept}
    for c in new:
        worst[c.name] = max(worst.get(c.name, c), c, key=lambda c: (not c.ok, c.error / c.tolerance))
    kept[:] = sorted(worst.values(), key=lambda c: c.name == "logits")
