"""Makes the fake GPU the machine's GPU: the environment that asks for that, and its startup."""

import atexit
import json
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tests.fake_gpu import libcuda
from tests.fake_gpu.card import CARDS
from tests.fake_gpu.device import FakeGPU, cache_folder

BROKEN_RULE_STATUS = 70
_SETTINGS = "CUDNNWRAP_FAKE_GPU"


@dataclass
class Plant:
    """A fault or a hang at a function's `nth` call, among the calls made where `text` is seen."""

    function: str
    nth: int
    effect: str
    text: str
    seen: int = 0

    @classmethod
    def parse(cls, written: str) -> "Plant":
        found = re.fullmatch(r"(\w+):([1-9]\d*):(fault|hang)(?:@(.+))?", written)
        if not found:
            raise ValueError(f"{written!r} is not FUNCTION:N:fault or FUNCTION:N:hang, then @TEXT")
        if not FakeGPU.has_function(found[1]):
            raise ValueError(f"the fake GPU has no function {found[1]}")
        return cls(found[1], int(found[2]), found[3], found[4] or "")

    def is_due(self, name: str) -> bool:
        if name != self.function or not any(self.text in place for place in _command_and_test()):
            return False
        self.seen += 1
        return self.seen == self.nth


def environment(card: str, memory: int, plants: Sequence[str] = ()) -> dict[str, str]:
    """This process's environment, with what gives every Python process a fake GPU of its own."""

    def first_on(variable: str, folder: Path) -> str:
        return os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))

    return os.environ | {
        _SETTINGS: json.dumps({"card": card, "memory": memory, "plants": list(plants)}),
        "CUDNNWRAP_CACHE": str(cache_folder()),
        "LD_LIBRARY_PATH": first_on("LD_LIBRARY_PATH", libcuda.build().parent),
        "PYTHONPATH": first_on("PYTHONPATH", Path(__file__).with_name("startup")),
    }


def start() -> None:
    settings = json.loads(os.environ[_SETTINGS])
    device = FakeGPU(settings["memory"], CARDS[settings["card"]])
    plants = [Plant.parse(each) for each in settings["plants"]]
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")

    def before_call(name: str) -> None:
        for plant in [each for each in plants if each.is_due(name)]:
            if plant.effect == "hang":
                libcuda.load().fake_gpu_hang()
            device.fault(name)

    device.before_each_call(before_call)
    device.on_violation(lambda text: _print(f"{text} (in {_command_and_test()[-1]})"))
    device.install_for_good(visible=not hidden)
    atexit.register(_fail_if_rules_were_broken, device)


def _command_and_test() -> list[str]:
    """The command line, then the running test if there is one."""
    return list(filter(None, [" ".join(sys.orig_argv), os.environ.get("PYTEST_CURRENT_TEST")]))


def _print(violation: str) -> None:
    os.write(2, f"fake GPU: broken rule: {violation}\n".encode())


def _fail_if_rules_were_broken(device: FakeGPU) -> None:
    if device.violations:
        sys.stdout.flush()
        sys.stderr.flush()
        # Again, since pytest hides what a passing test printed.
        _print(f"{len(device.violations)} in all, of which the first was {device.violations[0]}")
        os._exit(BROKEN_RULE_STATUS)  # nothing else sets the status this late
