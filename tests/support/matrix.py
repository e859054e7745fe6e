"""Broad sets of cases, of which the default run takes a few. `pytest -m matrix` runs the rest."""

import itertools

import pytest


def parametrize(default, **axes):
    """Parametrize over every combination of the axes. `default` lists the combinations of the default run."""
    cases = list(itertools.product(*axes.values()))
    default = [case if isinstance(case, tuple) else (case,) for case in default]
    assert all(case in cases for case in default), "a default case is not in the matrix"
    params = [pytest.param(*case, marks=() if case in default else pytest.mark.matrix) for case in cases]
    return pytest.mark.parametrize(list(axes), params, ids=str)
