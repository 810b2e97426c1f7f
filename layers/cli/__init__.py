"""The `cudnnwrap` command."""

import argparse
import io
import sys
from collections.abc import Sequence

import cudnnwrap as cw
from layers.cli import doctor, inspect, predict, train


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="cudnnwrap", description=cw.__doc__)
    parser.add_argument("--version", action="version", version=cw.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    modules = {"train": train, "predict": predict, "inspect": inspect, "doctor": doctor}
    for name, module in modules.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # names may have letters that it cannot encode
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return int(arguments.run(arguments))
    except (cw.Error, OSError) as error:
        cw.distributed.fail(f"cudnnwrap: {error}")
        return 1
    except KeyboardInterrupt:
        cw.distributed.fail("cudnnwrap: interrupted", 130)
        return 130
