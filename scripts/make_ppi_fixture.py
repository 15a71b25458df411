"""Writes ppi-python's answers for the tests of crates/results/src/review/ppi.rs.

Usage: python scripts/make_ppi_fixture.py > tests/fixtures/ppi.json
"""

import json
import random
from importlib.metadata import version

import numpy as np
from ppi_py import ppi_mean_ci, ppi_mean_pointestimate

# Numbers of cases by the judge's outcome, and then by the label: failed, passed or none.
Counts = list[list[int]]
UNLABELLED = 2


def simulate(rng: random.Random, labelled: int, rate: float, false_pass: float, false_fail: float) -> Counts:
    counts = [[0, 0, 0], [0, 0, 0]]
    for index in range(799):
        truth = rng.random() < rate
        judge = rng.random() < (1 - false_fail if truth else false_pass)
        counts[judge][truth if index < labelled else UNLABELLED] += 1
    return counts


def fit(counts: Counts) -> tuple[float, list[float]]:
    cases = [(judge, label) for judge in (0, 1) for label in range(3) for _ in range(counts[judge][label])]
    data = (
        np.array([float(label) for _, label in cases if label != UNLABELLED]),
        np.array([float(judge) for judge, label in cases if label != UNLABELLED]),
        np.array([float(judge) for judge, label in cases if label == UNLABELLED]),
    )
    return ppi_mean_pointestimate(*data).item(), [end.item() for end in ppi_mean_ci(*data, alpha=0.05)]


def answers(counts: Counts) -> dict[str, object]:
    value, interval = fit(counts)
    with_pseudo_cases = [[failed + 1, passed + 1, unlabelled] for failed, passed, unlabelled in counts]
    adjusted = fit(with_pseudo_cases)[1]
    return {"counts": counts, "value": value, "interval": interval, "adjusted_interval": adjusted}


def main() -> None:
    rng = random.Random(0)
    # The last judge is wrong more often than right, so its weight is cut off at zero.
    judges = [(0.0, 0.0), (0.05, 0.05), (0.3, 0.0), (0.0, 0.3), (0.3, 0.3), (0.7, 0.7)]
    sizes = [(20, 0.5), (50, 0.2), (200, 0.8), (700, 0.5)]
    samples = [answers(simulate(rng, *size, *judge)) for size in sizes for judge in judges]
    lines = ",\n".join(json.dumps(sample) for sample in samples)
    print(f'{{"ppi-python": "{version("ppi-python")}", "samples": [\n{lines}\n]}}')


if __name__ == "__main__":
    main()
