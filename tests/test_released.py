"""Every name of a release can still be imported, and called as it could then.

`released.json` has them by module. Run at a release, `python -m tests.test_released` adds that release's.
"""

import ast
import inspect
import json
from functools import reduce
from importlib import import_module
from pathlib import Path

RELEASED = Path(__file__).with_name("released.json")


def resolve(module, name):
    return reduce(getattr, name.split("."), import_module(module))


def parameters(thing):
    """Each as `name`, with `*` before it if it is keyword-only and `=` after it if it may be left out."""
    if not callable(thing) or not str(getattr(thing, "__module__", "")).startswith(("proxy", "outbox")):
        return []
    try:
        listed = inspect.signature(thing).parameters.values()
    except ValueError:  # an exception without an `__init__` of its own
        return []
    return [
        "*" * (each.kind is each.KEYWORD_ONLY) + each.name + "=" * (each.default is not each.empty)
        for each in listed
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]


def takes_every_call(now, then):
    def positional(names):
        return [name.rstrip("=") for name in names if not name.startswith("*")]

    def required(names):
        return {name.lstrip("*") for name in names if not name.endswith("=")}

    return (
        positional(now)[: len(positional(then))] == positional(then)
        and {name.strip("*=") for name in then} <= {name.strip("*=") for name in now}
        and required(now) <= required(then)
    )


def test_every_released_name_takes_the_calls_that_it_took():
    broken = [
        f"{module}.{name}"
        for module, names in json.loads(RELEASED.read_text()).items()
        for name, then in names.items()
        if not takes_every_call(parameters(resolve(module, name)), then.split())
    ]

    assert broken == []


def defined(body, within=""):
    for node in body:
        if within and isinstance(node, ast.AnnAssign):
            continue  # a field, which the class's own parameters cover
        targets = getattr(node, "targets", [getattr(node, "target", node)])
        names = (getattr(each, "name", None) or getattr(each, "id", "_") for each in targets)
        for name in (name for name in names if not name.startswith("_")):
            yield within + name
            if isinstance(node, ast.ClassDef):
                yield from defined(node.body, f"{within}{name}.")


if __name__ == "__main__":
    released = json.loads(RELEASED.read_text()) if RELEASED.exists() else {}
    for path in sorted(path for top in ("outbox", "proxy") for path in Path(top).rglob("*.py")):
        module = ".".join(path.with_suffix("").parts).removesuffix(".__init__")
        for name in defined(ast.parse(path.read_text()).body):
            released.setdefault(module, {})[name] = " ".join(parameters(resolve(module, name)))
    lines = (f"{json.dumps(module)}: {json.dumps(names)}" for module, names in released.items())
    RELEASED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
