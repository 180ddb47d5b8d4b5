"""What was released stays offered, and the API reference lists and explains all of it."""

import inspect
import json
import re

from api_reference import BUILT_BY_USERS, REFERENCE, RELEASED, members, offered, public, reference


def breaks(then, now):
    """Whether a call that fitted the arguments `then` could fail, or change, with those `now`."""
    positional = then[: then.index("*")] if "*" in then else then
    is_required = [word for word in now if word not in then and "=" not in word and word[0] != "*"]
    return (
        now[: len(positional)] != positional
        or not set(then) - {"*"} <= set(now)
        or bool(is_required)
    )


def test_breaks_are_recognised():
    then = ["x", "k=4", "*", "seed=0"]
    assert not breaks(then, ["x", "k=4", "n=1", "*", "fast=True", "seed=0"])
    for now in (
        ["x", "*", "k=4", "seed=0"],
        ["x", "k=8", "*", "seed=0"],
        ["x", "k=4"],
        [*then, "y"],
    ):
        assert breaks(then, now)


def test_what_was_released_is_still_offered():
    now, released = offered(), json.loads(RELEASED.read_text("utf-8"))
    assert [
        name for name, then in released.items() if name not in now or breaks(then, now[name])
    ] == []


def test_reference_is_current():
    assert REFERENCE.read_text("utf-8") == reference(), "run `make export`"


def documented():
    """Each public function, method and constructor, with its name and its documentation."""
    for name, value in public():
        if not inspect.isclass(value) or name in BUILT_BY_USERS:
            yield name, value, inspect.getdoc(value)
        if inspect.isclass(value):
            for key, method in members(value)[0].items():
                yield f"{name}.{key}", method, inspect.getdoc(method)


def test_every_public_argument_is_named_in_its_docstring():
    unexplained = {}
    for name, function, text in documented():
        quoted = re.findall(r"`\**(\w+)[^`]*`", text or "")
        if missing := set(inspect.signature(function).parameters) - {"self", *quoted}:
            unexplained[name] = sorted(missing)
    assert not unexplained, "\n".join(f"{name}: {words}" for name, words in unexplained.items())
