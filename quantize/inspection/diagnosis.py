"""Says why a file is far from the float model, and finds a remedy by trying it."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from quantize.analysis.scores import Accuracy
from quantize.data import Collected, Samples, collect
from quantize.errors import ExportError, QuantizeError
from quantize.inspection import comparison, sensitivity
from quantize.inspection.file_accuracy import measure_file
from quantize.inspection.layers import Neighbours
from quantize.inspection.remedies import rule_for
from quantize.inspection.tflite import File
from quantize.ir.graph import listed
from quantize.litert.building import build
from quantize.preparation import calibrate, lower_program
from quantize.settings import Rule
from quantize.simulation.model import QuantizedModel

_BLAMED_SHARE = 0.9  # The layers that are named cause this much of the error.
_FLOAT_ROUNDS = 4  # Once the worst layers are float, the next worst come to light.
_MARGIN = 2  # A trial has fewer samples than the user's next run, so it must pass with room.


def refusal(
    qmodel: QuantizedModel, content: bytes, accuracy: Accuracy, options: Mapping[str, Any]
) -> str:
    """Returns the message for a file that is not written. `options` are those it was built with."""
    blamed, around = _blame(qmodel, content)
    attempt = functools.partial(_try, qmodel, options)
    lines = [f"{accuracy.complaint()} It was not written."]
    if blamed:
        lines.append(f"Most of the error arises at {listed(blamed)}.")
    if remedies := [
        *_integer_remedy(qmodel, around, attempt),
        *_float_remedy(qmodel, around, attempt),
    ]:
        lines += ["Give `prepare` one of these, which were tried on the same samples:", *remedies]
    else:
        lines.append("More bits were tried, and are not enough.")
    lines.append(
        "Check that the samples are scaled as in training. To write the file as it is, as an "
        "untrained network needs, give `export` allow_inaccurate=True."
    )
    return "\n".join(lines)


def way_around(qmodel: QuantizedModel, layer: str, options: Mapping[str, Any]) -> str:
    """Returns what avoids a layer at which LiteRT fails, if anything that is tried does."""
    rules = qmodel.plan.settings.rules
    changes: list[dict[str, Any]] = [
        {"rules": (rule_for([layer], activation_bits=bits), *rules)} for bits in (8, 16)
    ]
    changes.append({"allow_float": True, "rules": (rule_for([layer], keep_float=True), *rules)})
    for change in changes if qmodel.examples else ():
        if (trial := _try(qmodel, options, change)) and trial.works:
            return f"\nGive `prepare` this, which was tried on the same samples:\n{trial.line}"
    return ""


def _blame(qmodel: QuantizedModel, content: bytes) -> tuple[list[str], list[str]]:
    """Returns the layers that cause most of the error; and those with the layers that read them."""
    try:
        pair = comparison.paired_run(qmodel, File(content), _collected(qmodel))
    except QuantizeError:  # The file has other shapes than the samples.
        pair = comparison.paired_run(qmodel, File(build(qmodel).content), _collected(qmodel))
    try:
        ranked = sorted(zip(*sensitivity.score_layers(pair)), key=lambda x: -x[0].share)
    except (QuantizeError, LookupError, tf.errors.OpError):  # Such as for an op with no gradient.
        return [], []
    neighbours = Neighbours(pair.lowered.ops)
    blamed, around, share = [], [], 0.0
    for score, site in ranked:
        if share < _BLAMED_SHARE and score.share:
            blamed.append(score.name)
            around += neighbours.around(site)
        share += score.share
    return list(dict.fromkeys(blamed)), list(dict.fromkeys(around))


def _collected(qmodel: QuantizedModel) -> Collected:
    samples = _samples(qmodel)
    return collect(samples, len(samples))


def _samples(qmodel: QuantizedModel) -> Samples:
    assert qmodel.examples is not None
    return qmodel.examples if qmodel.program.states else qmodel.examples.with_extremes()


def _integer_remedy(qmodel: QuantizedModel, layers: list[str], attempt: _Attempt) -> Iterator[str]:
    """Yields the cheapest change that works and keeps the file integer, if there is one."""
    assert qmodel.examples is not None
    settings = qmodel.plan.settings
    changes: list[dict[str, Any]] = [{"effort": "best"}] * (qmodel.examples.effort != "best")
    changes += [{"per_channel": True}] * (not settings.per_channel)
    changes += (
        [{"rules": (rule_for(layers, activation_bits=16), *settings.rules)}] if layers else []
    )
    for change in [*changes, {"activation_bits": 16}]:
        if (trial := attempt(change)) and trial.works:
            yield trial.line
            return


def _float_remedy(qmodel: QuantizedModel, layers: list[str], attempt: _Attempt) -> Iterator[str]:
    for _ in range(_FLOAT_ROUNDS if layers else 0):
        rules = (rule_for(layers, keep_float=True), *qmodel.plan.settings.rules)
        if not (trial := attempt({"allow_float": True, "rules": rules})):
            return
        if trial.works:
            yield trial.line
            return
        more = [name for name in _blame(trial.qmodel, trial.content)[1] if name not in layers]
        if not more:
            return
        layers = [*layers, *more]


@dataclasses.dataclass(frozen=True)
class _Trial:
    change: dict[str, Any]  # Keywords of `prepare`.
    qmodel: QuantizedModel
    content: bytes
    accuracy: Accuracy
    drops_types: bool

    @property
    def works(self) -> bool:
        return not self.accuracy.is_far(_MARGIN)

    @property
    def line(self) -> str:
        def spelt(value: Any) -> Any:
            return list(map(Rule.to_json, value)) if isinstance(value, tuple) else value

        keywords = ", ".join(f"{name}={spelt(value)!r}" for name, value in self.change.items())
        proviso = ", without input_type and output_type" * self.drops_types
        return f"  {keywords}  # Gives {self.accuracy.sqnr:.1f} dB{proviso}."


_Attempt = Callable[[dict[str, Any]], _Trial | None]


def _try(
    qmodel: QuantizedModel, options: Mapping[str, Any], change: dict[str, Any]
) -> _Trial | None:
    """Prepares, builds and measures the model again. Returns None if any of that is refused."""
    assert qmodel.examples is not None
    fields = {"effort": qmodel.examples.effort, **change}
    effort = fields.pop("effort")
    try:
        with warnings.catch_warnings(action="ignore"):
            settings = dataclasses.replace(qmodel.plan.settings, **fields)
            program, lowered = lower_program(qmodel.program, settings, qmodel.sample_shapes)
            again = calibrate(program, lowered, settings, _samples(qmodel), effort)
            again.examples = qmodel.examples
            content, drops_types = _built(again, options)
            accuracy = measure_file(again, content)
    except QuantizeError:
        return None
    return _Trial(change, again, content, accuracy, drops_types) if accuracy else None


def _built(qmodel: QuantizedModel, options: Mapping[str, Any]) -> tuple[bytes, bool]:
    """Also says whether the types that the user asked for no longer suit the ports."""
    try:
        return build(qmodel, **options).content, False
    except ExportError:
        return build(qmodel, **{**options, "input_type": None, "output_type": None}).content, True
