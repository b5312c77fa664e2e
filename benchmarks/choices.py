"""How often the cost model picks the faster of two forms of one computation.

Usage: python benchmarks/choices.py [--profile FILE] [--cases N]

The sizes are drawn at random, and are not those that `eaves calibrate` fits. Only pairs whose measured times differ
by more than 10% count.
"""

import argparse
import itertools
import math
import random
from collections import Counter
from functools import partial

from tables import header, row

from eaves.tuning import probes
from eaves.tuning.calibration import measure
from eaves.tuning.store import cpu_profile
from egraph.cost.estimate import estimate
from egraph.cost.roofline import Roofline

_CLEAR_DIFFERENCE = 1.1


def draw(generator: random.Random) -> partial[probes.Forms]:
    pick = generator.choice
    if (kind := generator.random()) < 0.4:
        rows, widths = pick([1, 2, 8, 24, 49, 77, 128, 197, 400]), [160, 288, 384, 576, 768, 1280, 3072]
        return partial(probes.matmul, rows, pick(widths), pick(widths))
    if kind < 0.85:
        side, channels = pick([(7, 448), (10, 320), (14, 224), (20, 160), (28, 96), (40, 80), (56, 48), (80, 40)])
        groups, stride = pick([1, 1, 1, 8, channels]), pick([1, 1, 2])
        return partial(probes.convolution, side, channels, channels, pick([3, 3, 3, 5]), stride, groups)
    return partial(probes.attention, pick([4, 9, 16]), pick([77, 160, 384, 900]), pick([32, 64, 80]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--profile", help="by default the calibrated one, or else the built-in one")
    parser.add_argument("--cases", type=int, default=50)
    arguments = parser.parse_args()
    costs, generator = Roofline(cpu_profile(arguments.profile)), random.Random(0)
    counts = Counter[str]()
    for forms in measure([draw(generator) for _ in range(arguments.cases)], math.inf):
        times = sorted((sample.seconds, estimate(sample.graph, costs).seconds) for sample in forms.values())
        for (fast, predicted_fast), (slow, predicted_slow) in itertools.combinations(times, 2):
            if slow > _CLEAR_DIFFERENCE * fast:
                counts.update(pairs=1, right=predicted_fast < predicted_slow)
    header("Pairs", "Picked the faster", "Share")
    row([counts["pairs"], counts["right"], f"{counts['right'] / counts['pairs']:.0%}"])


if __name__ == "__main__":
    main()
