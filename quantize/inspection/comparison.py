"""`compare`: a file against the float model that it was made from."""

from __future__ import annotations

import collections
import dataclasses
import json
import os
from typing import Any

from graph_transforms import collector
from graph_transforms.files import write_atomically
from quantize import sources, storage
from quantize.analysis.scores import Accuracy, OutputScore
from quantize.data import Collected, collect
from quantize.errors import DataError, ModelError
from quantize.inspection import sensitivity
from quantize.inspection.outputs import score_outputs
from quantize.inspection.paired_runs import PairedRun
from quantize.inspection.remedies import OVERALL_ADVICE, LayerScore
from quantize.inspection.tables import table
from quantize.inspection.tflite import File
from quantize.memory.footprint import Footprint, footprint_of_file
from quantize.preparation import lower_program
from quantize.settings import Rule, Settings
from quantize.simulation.model import QuantizedModel

MAX_SAMPLES = 5000
_STANDS_OUT, _LEAST_SHOWN = 0.2, 0.005  # Shares of the error.
_MOST_ROWS = 15


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """Where a model has several outputs, each single figure is that of the worst."""

    path: str
    samples: int
    bytes: int
    float_bytes: int  # Of the float model's weights.
    peak_bytes: int  # Of activations that are in use at once.
    footprint: Footprint | None  # Its RAM in tflite-micro, and its arithmetic.
    latency_ms: float  # The median of one run, on one thread of this machine.
    float_ops: int  # How many of the file's operators compute in float.
    outputs: tuple[OutputScore, ...]
    layers: tuple[LayerScore, ...] = ()  # In the order of execution.

    @property
    def sqnr(self) -> float:
        return Accuracy(self.samples, self.outputs).sqnr

    @property
    def changed(self) -> float | None:
        return Accuracy(self.samples, self.outputs).changed

    @property
    def _least_accurate(self) -> OutputScore:
        return min(self.outputs, key=lambda y: 2 if y.accuracy is None else y.accuracy)

    @property
    def accuracy(self) -> float | None:
        return self._least_accurate.accuracy

    @property
    def float_accuracy(self) -> float | None:
        return self._least_accurate.float_accuracy

    @property
    def ranking(self) -> list[LayerScore]:
        """The layers, with the one that itself costs most first."""
        return sorted(self.layers, key=lambda layer: -layer.share)

    @property
    def rule(self) -> Rule | None:
        """The rule that would remove the worst layer's error. Put it before any others."""
        return self.ranking[0].rule if self.layers else None

    @property
    def advice(self) -> str:
        """What to change: the worst layer, or the whole model if none stands out."""
        if not self.layers or not (worst := self.ranking[0]).share:
            return ""
        if worst.share >= _STANDS_OUT:
            return f"{worst.name} costs most. {worst.advice}"
        causes = collections.defaultdict[str, float](float)
        for layer in self.layers:
            causes[layer.cause] += layer.share
        cause = max(causes, key=causes.__getitem__)
        return (
            f"No layer stands out, and {causes[cause]:.0%} of the error is from {cause}. "
            f"{OVERALL_ADVICE[cause]} {worst.name} costs most, and this rule is for it alone."
        )

    def misses(
        self,
        *,
        max_bytes: int | None = None,
        max_changed: float | None = None,
        min_accuracy: float | None = None,
        min_sqnr: float | None = None,
    ) -> list[str]:
        """Returns a sentence for each limit that the file does not meet."""
        missed = []
        if max_bytes is not None and self.bytes > max_bytes:
            missed.append(f"The file has {self.bytes:,} bytes, over the limit of {max_bytes:,}.")
        if max_changed is not None:
            if self.changed is None:
                raise DataError("No output chooses a class, so none can change. Use min_sqnr.")
            if self.changed > max_changed:
                missed.append(
                    f"{self.changed:.2%} of predictions changed, over the limit of "
                    f"{max_changed:.2%}."
                )
        if min_accuracy is not None:
            if self.accuracy is None:
                raise DataError(
                    "min_accuracy needs class labels that fit an output: (x, y), or `y` in an .npz "
                    "file. Without them, use max_changed or min_sqnr."
                )
            if self.accuracy < min_accuracy:
                missed.append(
                    f"Top-1 is {self.accuracy:.2%}, under the limit of {min_accuracy:.2%}."
                )
        if min_sqnr is not None and self.sqnr < min_sqnr:
            missed.append(f"SQNR is {self.sqnr:.1f} dB, under the limit of {min_sqnr:g} dB.")
        return missed

    def figures(self) -> list[str]:
        """Returns a line for each output."""
        return list(map(str, self.outputs))

    def __str__(self) -> str:
        kind = f"{self.float_ops} ops in float" if self.float_ops else "fully integer"
        lines = [
            f"{self.path}: {self.bytes:,} bytes (float weights {self.float_bytes:,}), {kind}",
            f"  {self.latency_ms:.3g} ms a run, {self.peak_bytes:,} bytes of activations at most",
            f"On {self.samples:,} samples:",
            *(f"  {line}" for line in self.figures()),
        ]
        if shown := [x for x in self.ranking[:_MOST_ROWS] if x.share >= _LEAST_SHOWN]:
            rows = [
                (f"{x.share:.1%}", f"{x.sqnr:.1f}", x.cause, x.kernel, x.width, x.name)
                for x in shown
            ]
            head = ("share", "SQNR", "cause", "kernel", "width", "layer")
            lines += ["", table(head, rows, numeric=(0, 1))]
            if rest := self.ranking[len(shown) :]:
                share = sum(x.share for x in rest)
                lines.append(f"{share:.1%} of the error is from the rest: {len(rest)} more.")
        if self.advice and self.rule:
            lines += ["", self.advice, f"  {json.dumps(self.rule.to_json())}"]
        return "\n".join(lines)

    __repr__ = __str__

    def to_json(self) -> str:
        figures = ("sqnr", "changed", "accuracy", "float_accuracy")
        fields = {name: getattr(self, name) for name in figures} | dataclasses.asdict(self)
        for entry, layer in zip(fields["layers"], self.layers):
            entry["rule"] = layer.rule and layer.rule.to_json()
        return json.dumps(fields, indent=2)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes the report as one self-contained page."""
        from quantize.inspection import report  # Matplotlib takes a second to import.

        write_atomically(path, report.page(self).encode())

    def _repr_html_(self) -> str:
        from quantize.inspection import report

        return report.framed(self)


def paired_run(model: Any, file: File, collected: Collected, **loading: Any) -> PairedRun:
    model = storage.load(model) or model
    if not isinstance(model, QuantizedModel):
        program = sources.load(model, data_specs=collected.guess_specs(), training=False, **loading)
    elif given := [keyword for keyword, value in loading.items() if value]:
        raise ModelError(
            f"The model is quantized already, so `{given[0]}` cannot apply. Leave it out, or give "
            "the float model."
        )
    else:
        program = model.program
    samples = collected.fit_to(program.inputs, program.batch_size)
    shapes = [x.shape[1:] for x in samples.inputs]
    return PairedRun(*lower_program(program, Settings(allow_float=True), shapes), file, samples)


def measure(pair: PairedRun) -> Comparison:
    """Returns all figures but the layers'."""
    outputs, seconds = score_outputs(pair)
    return Comparison(
        path=pair.file.path,
        samples=len(pair.samples),
        bytes=len(pair.file.content),
        float_bytes=sum(variable.value.nbytes for variable in pair.program.variables),
        peak_bytes=pair.file.peak_bytes(),
        footprint=footprint_of_file(pair.file),
        latency_ms=seconds * 1000,
        float_ops=len(pair.file.float_operators()),
        outputs=outputs,
    )


@collector.paused()
def compare(
    model: Any,
    tflite: str | os.PathLike[str] | bytes,
    data: Any,
    *,
    layers: bool = True,
    max_samples: int = MAX_SAMPLES,
    **loading: Any,
) -> Comparison:
    """Runs a `.tflite` file and its float model on `data`, and finds where they part.

    Args:
      model: anything that `prepare` takes, or its result, which stands for its float source.
      tflite: the path or the content of a file that was made from the model, by any tool.
      data: as for `prepare`. Labels add top-1 accuracy, or the error of a regression.
      layers: whether to measure each layer whose tensor the file still has under its name.
      max_samples: how many samples to use, by a seeded choice.
      **loading: `inputs`, `input_shapes`, `outputs`, `feeds`, `signature` and `custom_objects`,
        as they were for `prepare`.
    """
    sources.check_keywords("compare", loading)
    pair = paired_run(
        model, File(tflite), collect(data, max_samples, keeps_extremes=False), **loading
    )
    comparison = measure(pair)
    scores = sensitivity.score_layers(pair)[0] if layers else ()
    return dataclasses.replace(comparison, layers=tuple(scores))
