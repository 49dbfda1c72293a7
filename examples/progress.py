"""The command line, progress lines and learning curve that the examples share."""

import argparse
import csv
import time
from pathlib import Path

from matplotlib.figure import Figure


def arguments(name, description, steps, env=None):
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    if env:
        parser.add_argument("--env", default=env)
    parser.add_argument("--steps", type=int, default=steps, help="env steps to train for")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs", name))
    return parser.parse_args()


class Curve:
    """Prints each point. On leaving its block, even by Ctrl-C, saves curve.csv and curve.png."""

    def __init__(self, folder, measure):
        self.folder, self.measure = folder, measure
        self.points = []
        self.began = time.monotonic()

    def add(self, steps, value, note=""):
        seconds = time.monotonic() - self.began
        self.points.append((steps, round(seconds, 2), float(value)))
        pace = f"{steps:>9,} steps  {seconds:5.1f} s  {steps / seconds:>7,.0f} steps/s"
        print(f"{pace}  {self.measure} {value:6.2f}  {note}".rstrip(), flush=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.folder.mkdir(parents=True, exist_ok=True)
        with open(self.folder / "curve.csv", "w", newline="") as file:
            csv.writer(file).writerows([("steps", "seconds", self.measure), *self.points])
        axes = Figure().add_subplot(xlabel="env steps", ylabel=self.measure)
        axes.plot([point[0] for point in self.points], [point[2] for point in self.points])
        axes.figure.savefig(self.folder / "curve.png")
        print(f"The learning curve is in {self.folder}")
