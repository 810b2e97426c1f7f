"""Runs the command on the CPU, and reads what it wrote."""

import json
from pathlib import Path

from layers.cli import main


def command(line):
    return main([*line.split(), "--device", "cpu"])


def epochs_in(metrics):
    return len(json.loads(Path(metrics).read_text())["train_loss"])
