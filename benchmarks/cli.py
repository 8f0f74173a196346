"""The command line. Each command is a module with `add_arguments(parser)` and `run(options)`."""

import argparse
import sys
from collections.abc import Sequence

from benchmarks import measure, suites
from benchmarks.cost_model import fit, rules, sample
from benchmarks.report import pages

_COMMANDS = {
    "all": measure,
    "report": pages,
    "sample-costs": sample,
    "fit-costs": fit,
    "derive-rules": rules,
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(prog="python -m benchmarks", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        # Every suite's name starts a measurement, as `all` does.
        aliases = [suite for suite in suites.NAMES if suite != name] if module is measure else []
        summary = str(module.__doc__).splitlines()[0]
        command = commands.add_parser(
            name, aliases=aliases, help=summary, description=summary, allow_abbrev=False
        )
        command.set_defaults(run=module.run, arguments=arguments)
        module.add_arguments(command)
    options = parser.parse_args(arguments)
    try:
        return options.run(options)
    except (OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
