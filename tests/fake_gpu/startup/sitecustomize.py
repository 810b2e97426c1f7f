"""The launcher puts this on PYTHONPATH. The fake GPU starts once cuda.bindings is imported."""

import sys
from importlib.machinery import PathFinder
from pathlib import Path


class _StartWithBindings:
    def find_spec(self, name, path, target=None):
        spec = PathFinder.find_spec(name, path) if name == "cuda.bindings" else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_start(module):
                execute(module)
                # Last, so that an installed cudnnwrap is not hidden by the checkout's.
                sys.path.append(str(Path(__file__).parents[3]))
                from tests.fake_gpu import machine  # noqa: PLC0415

                machine.start()

            spec.loader.exec_module = execute_and_start
        return spec


sys.meta_path.insert(0, _StartWithBindings())
