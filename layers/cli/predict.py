"""Print a trained run's classes and probabilities for pictures."""

import argparse
from pathlib import Path

import numpy as np

import cudnnwrap as cw
from layers.cli import runs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    runs.add_run_and_device(parser)
    parser.add_argument("images", type=Path, nargs="+", metavar="IMAGE")
    parser.add_argument(
        "--top", type=int, default=3, metavar="N", help="classes to print (default: 3)"
    )


def run(arguments: argparse.Namespace) -> int:
    top, failed = cw.arguments.integer(arguments.top, "--top", least=1), False
    with cw.Handler(arguments.device), cw.no_grad():
        trained = runs.TrainedRun.open(arguments.folder)
        probabilities = cw.jit(lambda batch: cw.softmax(trained.net(batch))[0])
        for path in arguments.images:
            try:
                batch = trained.batch_of(path)
            except cw.Error as error:  # the other pictures still get their answers
                runs.print_problem(error)
                failed = True
                continue
            scores = probabilities(batch).numpy()
            best = np.argsort(-scores, kind="stable")[:top]
            print(f"{path}:", ", ".join(f"{trained.classes[n]} {scores[n]:.1%}" for n in best))
    return int(failed)
