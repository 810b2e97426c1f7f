"""The `cudnnwrap` command."""

import argparse
import io
import sys
from collections.abc import Sequence

import cudnnwrap as cw
from layers.cli import doctor, inspect, predict, train
from layers.stopping import Terminated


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
    except MemoryError as error:  # from NumPy or Pillow, outside the handler's pool
        detail = f" ({error})" if str(error) else ""
        remedy = "train with a smaller --size or --batch-size"
        cw.distributed.fail(f"cudnnwrap: out of memory{detail}; {remedy}")
        return 1
    except Terminated as stop:
        cw.distributed.fail("cudnnwrap: terminated", stop.code)
        return stop.code
    except KeyboardInterrupt:
        cw.distributed.fail("cudnnwrap: interrupted", 130)
        return 130
