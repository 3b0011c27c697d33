"""Runs every speed benchmark, with one thread and with all. It takes 45 minutes on two cores.

python -m benchmarks --tfmot_python=ENV/bin/python --contrib_python=ENV/bin/python
"""

import argparse
import subprocess
import sys

from benchmarks import training_step

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tfmot_python", required=True, help="A Python with tfmot and tf_keras.")
parser.add_argument("--contrib_python", required=True, help="A Python with TensorFlow 1.15.")
parser.add_argument("--repeats", default="2", help="Runs of each conversion.")
options = parser.parse_args()


def run(script: str, *flags: str, python: str = sys.executable) -> None:
    print(f"\n## {script} {' '.join(flags)}\n", flush=True)
    subprocess.run([python, "-m", f"benchmarks.{script}", *flags], check=True)


tfmot = f"--tfmot_python={options.tfmot_python}"
for threads in ("--threads=1", "--threads=0"):
    for model in training_step.MODELS:
        run("training_step", f"--model={model}", threads, tfmot)
    run("conversion", threads, tfmot, f"--repeats={options.repeats}")
for model in training_step.MODELS:
    run("training_step", f"--model={model}", "--profile")
run("contrib", "rewrite")
run("contrib", "rewrite", python=options.contrib_python)
run("transforms")
run("files")
run("growth")
run("arena")
run("sequences")
