"""Runs a command so that every Python process that it starts finds the fake GPU."""

import argparse
import os
import signal

from tests.fake_gpu import libcuda, machine
from tests.fake_gpu.card import CARDS
from tests.fake_gpu.device import DEFAULT_MEMORY


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.fake_gpu", description=__doc__)
    parser.add_argument("--card", choices=CARDS, default="H100", help="by default %(default)s")
    parser.add_argument("--memory", type=int, default=DEFAULT_MEMORY, metavar="BYTES")
    parser.add_argument(
        "--plant",
        action="append",
        default=[],
        metavar="FUNCTION:N:{fault,hang}[@TEXT]",
        help="in each process, the Nth call of this native function gives a sticky "
        "CUDA_ERROR_ILLEGAL_ADDRESS, or blocks for ever; with TEXT, a call counts only if the "
        "command line or PYTEST_CURRENT_TEST contains it",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND...")
    options = parser.parse_args()
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        parser.error("a command is needed")
    try:
        for written in options.plant:
            machine.Plant.parse(written)
        environment = machine.environment(options.card, options.memory, options.plant)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # or the command inherits Python's choice
        os.execvpe(command[0], command, environment)
    except (ValueError, libcuda.Unavailable) as error:
        parser.error(str(error))
    except OSError as error:
        parser.error(f"cannot run {command[0]}: {error.strerror}")


if __name__ == "__main__":
    main()
