"""Writes docs/api.md from the docstrings: `.venv/bin/python scripts/api_reference.py`.

api_outline.md has the page's order and prose. Three kinds of line in it stand for entries:

    ::: NAME ...        a section for each of these functions and classes
    ::: table NAME ...  one table of these functions
    ::: rest MODULE ... one table of these modules' public functions that are not on the page yet

Signatures are read from the source, so the page is the same on every version of Python.
"""

import ast
import importlib
import inspect
import re
import sys
import textwrap
from collections import defaultdict
from pathlib import Path
from typing import Any

from nxgraph.util import keywords

OUTLINE = Path(__file__).with_name("api_outline.md")
PAGE = Path(__file__).parent.parent / "docs" / "api.md"
# The packages whose `__all__` is public, by the names that the page gives them.
PACKAGES = {
    "nx": "nxgraph",
    "nn": "nxgraph.nn",
    "nx.neuron": "nxgraph.neuron",
    "integrations.server": "nxgraph.integrations.server",
    "integrations.ray": "nxgraph.integrations.ray",
}
# Only nxgraph itself or asyncio uses these members.
INTERNAL = {
    "Cache": "recur require_latest",
    "Composite": "deferred",
    "Generation": "start stream send throw close",
    "NeuronError": "summary fatal timed_out",
    "Report": "note doubt",
    "Tensor": "node local item tolist",
    "Weights": "adapted_name replacement variant declare matrix_dtype",
}
# These dataclasses' fields are internal, apart from those that their docstrings name.
NO_FIELDS = {"Cache", "Lowered", "Weights"}
# Users construct these classes, and another library calls their methods.
ONLY_CONSTRUCTED = {"NxgraphLM"}


def find(name: str) -> Any:
    """What `PACKAGE.NAME` names, for one of PACKAGES or any other module below nxgraph."""
    module, _, attribute = name.rpartition(".")
    return getattr(importlib.import_module(PACKAGES.get(module, f"nxgraph.{module}")), attribute)


def public() -> dict[str, Any]:
    names = [f"{package}.{name}" for package in PACKAGES for name in find(f"{package}.__all__")]
    return {name: find(name) for name in names}


def parse(value: Any) -> tuple[Any, list[str]]:
    """The syntax tree of a function or a class, and its lines."""
    source = textwrap.dedent(inspect.getsource(value))
    return ast.parse(source).body[0], source.splitlines()


def signature(name: str, value: Any) -> str:
    """The call with its parameters and defaults, and no types."""
    if isinstance(value, property):
        return name
    arguments = parse(value)[0].args
    arguments.args = [argument for argument in arguments.args if argument.arg != "self"]
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    text = ast.unparse(arguments).replace("'", '"').replace("*args, **kwargs", "...")
    return f"{name}({text})"


def members(cls: type) -> dict[str, Any]:
    """The public methods and properties."""
    hidden = INTERNAL.get(cls.__name__, "").split()
    found = {name: value for name, value in vars(cls).items() if name[0] != "_" and name not in hidden}
    return {
        name: value for name, value in found.items() if inspect.isfunction(value) or type(value) is property
    }


def table(header: list[str], rows: list[list[str]]) -> str:
    cells = [[" ".join(cell.split()).replace("|", r"\|") for cell in row] for row in rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *cells])


def fields(cls: type) -> str:
    """A dataclass's fields as its source has them, with their comments and any plain defaults."""
    node, lines = parse(cls)
    found = [lines[item.lineno - 1].strip() for item in node.body if isinstance(item, ast.AnnAssign)]
    shown = [re.sub(r" = field\(.*\)(?=$|  #)", "", line) for line in found if line[0] != "_"]
    return "\n".join(["```py", *shown, "```"])


class Reference:
    """`text` is the page. `undocumented` and `unlisted` have the public names that it falls short on."""

    def __init__(self) -> None:
        self.undocumented: list[str] = []
        self._shown: list[Any] = []
        self._keyword_tables: dict[str, dict[str, keywords.Keyword]] = {}
        text = re.sub(r"^::: (.*)$", self._expand, OUTLINE.read_text(encoding="utf-8"), flags=re.MULTILINE)
        self.text = re.sub(r"docs/([\w-]+\.md)", r"[\1](\1)", text)
        # Constants and aliases have no docstrings, so the outline names them.
        self.unlisted = [name for name, value in self._left().items() if f"`{name}`" not in text]

    def _left(self) -> dict[str, Any]:
        return {name: value for name, value in public().items() if all(value is not x for x in self._shown)}

    def _expand(self, line: re.Match[str]) -> str:
        match line[1].split():
            case ["rest", *modules]:
                left = {name: value for name, value in self._left().items() if inspect.isfunction(value)}
                names = {value: name for name, value in reversed(left.items()) if value.__module__ in modules}
                return self._table({name: find(name) for name in sorted(names.values())})
            case ["table", *names]:
                return self._table({name: find(name) for name in names})
            case names:
                return "\n\n".join(self._section(name, find(name)) for name in names)

    def _docstring(self, name: str, value: Any) -> str:
        self._shown.append(value)
        # A dataclass makes up a `__doc__` if it has none.
        text = ast.get_docstring(parse(value)[0]) if inspect.isclass(value) else value.__doc__
        if not (text := inspect.cleandoc(text or "").partition("Keyword Args:")[0].strip()):
            self.undocumented.append(name)
        text, _, arguments = text.partition("Args:\n")  # These become a list.
        return text + re.sub(r"^(\S)", r"- \1", textwrap.dedent(arguments), flags=re.MULTILINE)

    def _table(self, values: dict[str, Any]) -> str:
        """Functions share a row if their docstrings differ only in their own names."""
        rows = defaultdict(list)
        for name, value in values.items():
            text = self._docstring(name, value)
            text = text.replace(f"'s `{name.split('.')[-1]}`", "'s function of the same name")
            rows[text].append(f"`{signature(name, value)}`")
        return table(["Name", "What it does"], [[", ".join(calls), text] for text, calls in rows.items()])

    def _section(self, name: str, value: Any, level: str = "###") -> str:
        if inspect.ismodule(value):
            return self._docstring(name, value)
        if isinstance(value, property):
            return f"{level} {name}\n\n{self._docstring(name, value)}"
        if not inspect.isclass(value) or value.__name__ in ONLY_CONSTRUCTED:
            function = value.__init__ if inspect.isclass(value) else value
            parts = [self._call(name, function), self._docstring(name, value), self._keywords(name, function)]
            return "\n\n".join(filter(None, [f"{level} {name}", *parts]))
        cls = value.__name__
        parts = [f"### {name if name in public() else cls}", self._docstring(name, value)]
        if "__dataclass_fields__" in vars(value) and cls not in NO_FIELDS:
            parts.append(fields(value))
        found = {f"{cls}.{member}": each for member, each in members(value).items()}
        if cls in ("Model", "Cache"):
            parts += [self._section(member, each, "####") for member, each in found.items()]
        elif found:
            parts.append(self._table(found))
        return "\n\n".join(filter(None, parts))

    def _call(self, name: str, function: Any) -> str:
        text, result = signature(name, function), ast.unparse(parse(function)[0].returns)
        if result not in ("Any", "None") and not re.search("Callable|Generator", result):
            text += f" -> {result}"
        lines = textwrap.wrap(text, 100, subsequent_indent="    ", break_on_hyphens=False)
        return "\n".join(["```py", *lines, "```"])

    def _keywords(self, name: str, function: Any) -> str:
        """A table of the keywords in `**name: Unpack[...]`, and a link for those that an earlier one has."""
        rest = parse(function)[0].args.kwarg
        if not rest or not isinstance(rest.annotation, ast.Subscript):
            return ""
        declaration = inspect.unwrap(function).__globals__[rest.annotation.slice.id]
        new = {key: keyword for key, (_, keyword) in keywords.fields(declaration).items()}
        sources = []
        for owner, earlier in self._keyword_tables.items():
            if shared := [key for key in earlier if key in new]:
                some = (
                    "" if len(shared) == len(earlier) else ", ".join(f"`{key}`" for key in shared) + " from "
                )
                sources.append(
                    f"{some}the keywords listed under [{owner}](#{owner.replace('.', '').lower()})"
                )
                new = {key: keyword for key, keyword in new.items() if key not in shared}
        if not new:
            return f"`**{rest.arg}` takes {', and '.join(sources)}."
        self._keyword_tables[name] = new
        defaults = {
            key: f" Default: `{k.default!r}`.".replace("'", '"') for key, k in new.items() if k.default
        }
        rows = [[f"`{key}`", keyword.help + defaults.get(key, "")] for key, keyword in new.items()]
        return f"`**{rest.arg}` takes {', and '.join([*sources, 'these'])}:\n\n" + table(
            ["Keyword", "Meaning"], rows
        )


if __name__ == "__main__":
    reference = Reference()
    PAGE.write_text(reference.text, encoding="utf-8")
    problems = [f"{name} has no docstring" for name in reference.undocumented]
    problems += [f"{name} is not in {OUTLINE.name}" for name in reference.unlisted]
    sys.exit("\n".join(problems) or None)
