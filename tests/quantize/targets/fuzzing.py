"""Converts random graphs, and judges the files by the runtimes alone.

`python -m tests.quantize.targets.fuzzing 2000` runs that many seeds, and lists the faults.
"""

import argparse
import collections
import sys
import warnings

import numpy as np
import tensorflow as tf

import quantize
from tests import devices, runtimes
from tests.oracles import File
from tests.quantize.targets.random_graphs import generate

TARGETS = ("litert", "tflite-micro", "ethos-u")
LEAST_DECIBELS = 10


class Fault(Exception):
    pass


def _decibels(wanted, actual):
    """The variation about the mean, over the error."""
    error = np.mean((wanted - np.reshape(actual, wanted.shape)) ** 2)
    return 10 * np.log10(wanted.var() / (error + 1e-300) + 1e-30)


def _check_runtimes(file, target, samples, wanted, on_wheels):
    if target.startswith("ethos-u"):
        if left := devices.ops_left_on_cpu(file, target):
            raise Fault(f"Vela leaves {sorted(set(left))} on the CPU")
        return
    least = min(_decibels(wanted, file(samples)[0]) - 3, 25)
    others = runtimes.BUILDS if target == "tflite-micro" else runtimes.WHEELS * on_wheels
    for runtime in filter(runtimes.is_available, others):
        if (figure := _decibels(wanted, runtimes.run_on(runtime, file, samples)[0])) < least:
            raise Fault(f"{runtime} gives {figure:.1f} dB, and LiteRT {least + 3:.1f} or more")


def convert(seed, targets=TARGETS, on_wheels=True):
    """Returns what came of a seed, in a word or two. Anything that it raises is a fault."""
    function, samples, _ = generate(seed)
    target, turn = targets[seed % len(targets)], seed // len(targets)
    options = {"activation_bits": 16} if turn % 4 == 3 else {}
    wanted = np.float64(function(tf.constant(samples)))
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", UserWarning)
        try:
            effort = "best" if turn % 5 == 4 else "fast"
            qmodel = quantize.prepare(function, samples, target=target, effort=effort, **options)
        except quantize.UnsupportedError:
            return "refused by prepare"
        try:
            file = File.export(qmodel, allow_inaccurate=False)
        except quantize.ExportError as error:
            if "allow_inaccurate" not in str(error):
                raise
            return "refused as inaccurate"
    if (figure := _decibels(wanted, file(samples)[0])) < LEAST_DECIBELS:
        if not warned:
            raise Fault(f"a file of {figure:.1f} dB was written in silence")
        return "written with a warning"
    try:
        _check_runtimes(file, target, samples, wanted, on_wheels)
    except (Fault, runtimes.RuntimeFailure) as error:
        raise Fault(f"{error} The file has {' '.join(file.ops[:24])}.") from None
    return "written"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--targets", nargs="+", default=TARGETS)
    arguments, outcomes = parser.parse_args(), collections.Counter()
    for seed in range(arguments.first, arguments.first + arguments.count):
        print(f"seed {seed}", end="\r", file=sys.stderr)  # It stays on the screen after an abort.
        try:
            outcomes[convert(seed, arguments.targets)] += 1
        except Exception as error:
            outcomes["fault"] += 1
            _, samples, kinds = generate(seed)
            where = f"{arguments.targets[seed % len(arguments.targets)]} {samples.shape} {kinds}"
            print(f"{seed} {where}: {type(error).__name__}: {str(error)[:300]}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()))
    sys.exit(bool(outcomes["fault"]))


if __name__ == "__main__":
    main()
