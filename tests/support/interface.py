"""Describes the importable Octile's public names and flags, as data that JSON can hold."""

import argparse
import importlib
import inspect
import pkgutil
from unittest import mock

COMMANDS = {
    "octile": "octile.__main__",
    "octile.tune": "octile.tune.__main__",
    "octile-generate": "octile_gen.cli",
}


def parameters(function):
    """Each as [name, kind] or [name, kind, default]."""
    return [
        [each.name, each.kind.name, *([] if each.default is each.empty else [repr(each.default)])]
        for each in inspect.signature(function).parameters.values()
    ]


def _is_ours(value):
    return str(getattr(value, "__module__", "")).partition(".")[0] == "octile"


def _public(names):
    return sorted(name for name in names if not name.startswith("_"))


def _describe(path, value):
    if not inspect.isclass(value):
        yield path, parameters(value) if callable(value) else None
        return
    yield path, None if issubclass(value, Exception) else parameters(value)
    for name in _public(vars(value)):
        member = getattr(value, name)
        yield f"{path}.{name}", parameters(member) if inspect.isroutine(member) else None


def names():
    """The parameters of each "module:name", or None for what has none."""
    import octile

    found = {}
    for path in [
        "octile",
        *(each.name for each in pkgutil.walk_packages(octile.__path__, "octile.")),
    ]:
        if "._" in path:
            continue
        module = importlib.import_module(path)
        found[path] = None
        for name in _public(dir(module)):
            value = getattr(module, name)
            # What a plain module only imports is not its interface; what a package imports is.
            if _is_ours(value) and (hasattr(module, "__path__") or value.__module__ == path):
                found.update(_describe(f"{path}:{name}", value))
    return found


def _flags(command, parser):
    positions = 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from _flags(f"{command} {name}", inner)
            continue
        positions += not action.option_strings
        for flag in action.option_strings or [f"argument {positions}"]:
            yield (
                f"{command} {flag}",
                {
                    "takes_value": action.nargs != 0,
                    "repeats": isinstance(action, argparse._AppendAction),
                    "required": action.required,
                    "default": str(action.default),
                    "choices": sorted(action.choices or ()),
                },
            )


def flags():
    """Every command's flags, read from the parser that its `main` builds."""
    found = {}
    for command, module in COMMANDS.items():
        with mock.patch.object(
            argparse.ArgumentParser, "parse_args", autospec=True, side_effect=StopIteration
        ) as parse:
            try:
                importlib.import_module(module).main([])
            except StopIteration:
                found.update(_flags(command, parse.call_args.args[0]))
    return found
