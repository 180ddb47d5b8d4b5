"""Write docs/api.md from the docstrings. With --release, also record today's API as released."""

import argparse
import dataclasses
import inspect
import json
import sys
from functools import cached_property
from pathlib import Path

import centroid_affinity as ca
from centroid_affinity.cli import _parser
from centroid_affinity.parameters import parameters_of, read_report, report_notebooks

ROOT = Path(__file__).parents[1]
RELEASED, REFERENCE = ROOT / "tests/released.json", ROOT / "docs/api.md"
BUILT_BY_USERS = ["Polygon", "pages.Report"]  # the other classes are what functions return
CHAPTERS = [
    "auditing",
    "geometry",
    "data",
    "features",
    "dictionaries",
    "cones",
    "concepts",
    "package",
    "core",
]


def public():
    """Each public function and class, by the name that a user writes after `ca.`."""
    for prefix, space in [
        ("", ca),
        *((f"{n}.", getattr(ca, n)) for n in ("experiments", "plots", "pages")),
    ]:
        for name in space.__all__:
            if not inspect.ismodule(value := getattr(space, name)):
                yield prefix + name, value


def members(kind):
    """A class's own public methods, and the names of its fields and properties."""
    own = {name: value for name, value in vars(kind).items() if not name.startswith("_")}
    own.pop("extra_repr", None)  # PyTorch's hook, and not ours
    methods = {name: value for name, value in own.items() if inspect.isfunction(value)}
    is_data = dataclasses.is_dataclass(kind)
    fields = (
        [f.name for f in dataclasses.fields(kind)] if is_data else inspect.get_annotations(kind)
    )
    properties = [name for name, v in own.items() if isinstance(v, property | cached_property)]
    return methods, [name for name in fields if not name.startswith("_")] + properties


def arguments(function):
    """Each argument as `name` or `name=default`, with `*` before the keyword-only ones."""
    words = []
    for p in inspect.signature(function).parameters.values():
        if p.kind == p.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        words.append(str(p.replace(annotation=p.empty)))
    return [word for word in words if word != "self"]


def offered():
    """The arguments of every function, class, report and command, as released.json has them."""
    found = {}
    for name, value in public():
        if inspect.isclass(value):
            methods, attributes = members(value)
            found[name] = ["*", *(f"{attribute}=" for attribute in attributes)]
            found |= {f"{name}.{key}": arguments(method) for key, method in methods.items()}
            if name in BUILT_BY_USERS:
                found[f"{name}()"] = arguments(value)
        else:
            found[name] = arguments(value)
    for name in report_notebooks():
        declared = parameters_of(read_report(name)).values()
        found[f"report {name}"] = ["*", *(f"{p.name}={p.default!r}" for p in declared)]
    (commands,) = (a for a in _parser()._actions if isinstance(a, argparse._SubParsersAction))
    for name, parser in commands.choices.items():
        flags = [
            flag + "=" * (not a.required) for a in parser._actions for flag in a.option_strings
        ]
        found[f"command {name}"] = [
            *(a.dest for a in parser._actions if not a.option_strings),
            "*",
            *flags,
        ]
    return found


def entry(name, value):
    if not inspect.isclass(value):
        return (
            f"```python\nca.{name}({', '.join(arguments(value))})\n```\n\n{inspect.getdoc(value)}\n"
        )
    methods, attributes = members(value)
    lines = [f"- Attributes: {', '.join(f'`{a}`' for a in attributes)}."] if attributes else []
    if name in BUILT_BY_USERS:
        lines.insert(0, f"- Made with `ca.{name}({', '.join(arguments(value))})`.")
    for key, method in methods.items():
        summary = " ".join((inspect.getdoc(method) or "").split())
        lines.append(f"- `{key}({', '.join(arguments(method))})` {summary}".rstrip())
    return "\n\n".join(filter(None, [inspect.getdoc(value), "\n".join(lines)])) + "\n"


def reference():
    sections = {chapter.capitalize(): [] for chapter in CHAPTERS}
    for name, value in public():
        space, chapter = name.rpartition(".")[0], value.__module__.split(".")[1]
        chapter = chapter if chapter in CHAPTERS else "package"
        title = f"`ca.{space}`" if space else chapter.capitalize()
        sections.setdefault(title, []).append(f"### `{name}`\n\n{entry(name, value)}")
    top = (
        "# API reference\n\n"
        "Everything here is reached through `import centroid_affinity as ca`, and keeps working\n"
        "in later releases. Most classes are what functions return. `make export` writes this\n"
        "page from the docstrings.\n"
    )
    return "\n".join(
        [top, *(f"## {title}\n\n" + "\n".join(parts) for title, parts in sections.items())]
    )


if __name__ == "__main__":
    REFERENCE.write_text(reference(), "utf-8")
    if "--release" in sys.argv:
        lines = (f" {json.dumps(name)}: {json.dumps(words)}" for name, words in offered().items())
        RELEASED.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
