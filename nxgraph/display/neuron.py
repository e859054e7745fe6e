"""A plan for Neuron, and the estimated costs of a model's programs there."""

from collections.abc import Mapping, Sequence

from markupsafe import Markup

from nxgraph.backends.neuron.cost import ASSUMPTIONS
from nxgraph.display.markup import card, folded, note, table, tag
from nxgraph.neuron.program_costs import TITLE, ProgramCost, cost_table


def html(subject: str, facts: Mapping[str, str], costs: Sequence[ProgramCost]) -> str:
    summary = table([], facts.items(), 2)
    return card("Estimate, not a measurement", subject, summary, estimates(costs) if costs else "")


def estimates(costs: Sequence[ProgramCost]) -> Markup:
    names, *rows = cost_table(costs)
    indented = [(label.replace("  ", "\N{EM SPACE}"), *cells) for label, *cells in rows]
    return tag("div", tag("b", TITLE), table(names, indented), folded("Assumptions", *map(note, ASSUMPTIONS)))
