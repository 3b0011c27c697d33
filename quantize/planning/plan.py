"""The plan: every step, width and range, fixed before anything is simulated or written."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from typing import NamedTuple

from quantize.kernels import KERNELS
from quantize.kernels.steps import Step, Tensor
from quantize.planning import faint, sensitive
from quantize.planning.cover import Cover, listed
from quantize.planning.ranges import Range, share_ranges
from quantize.planning.widths import assign_widths
from quantize.settings import Settings


class Widened(NamedTuple):
    """What gets 16 bits because 8 were measured to wreck the results."""

    steps: frozenset[Step] = frozenset()
    ports: frozenset[Tensor] = frozenset()  # Inputs and outputs.
    warning: str = ""  # Why they are wrecked all the same.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan(Cover):
    settings: Settings
    ranges: tuple[Range, ...]
    range_numbers: Mapping[str, int]  # For each real tensor's name.
    widened: tuple[str, ...] = ()  # The layers, inputs and outputs that a measurement gave 16 bits.
    warning: str = ""  # Why the results are far from float, if no width could mend that.

    def range_of(self, tensor: Tensor) -> Range:
        return self.ranges[self.range_numbers[tensor.name]]

    def __str__(self) -> str:
        lines = [self._describe(step) for step in self.steps if step.kernel != "IDENTITY"]
        lines += [f"float {node.op} {node.name}: {node.reason}" for node in self.floats]
        return "\n".join([*lines, *self.notes()])

    def notes(self) -> list[str]:
        """Returns a line on what was widened and one with the warning, where there are any."""
        widened = f"16 bits, as 8 wrecked the results on the samples: {listed(self.widened)}"
        return [widened] * bool(self.widened) + [f"warning: {self.warning}"] * bool(self.warning)

    def _describe(self, step: Step) -> str:
        def ranges(tensors: list[Tensor] | tuple[Tensor, ...]) -> str:
            return " ".join(
                f"r{self.range_numbers[t.name]}" if t.is_real else t.dtype for t in tensors
            )

        kernel = "+".join(filter(None, [step.kernel, step.activation]))
        width = (f"W{step.weight_bits}" if KERNELS[step.kernel].weights else "") + f"A{step.bits}"
        return (
            f"{kernel:24} {width:5} {step.layer}  {ranges(step.tensors)} -> {ranges(step.outputs)}"
        )


def make_plan(
    cover: Cover,
    settings: Settings,
    spans: Mapping[str, float] | None = None,
    wide_inputs: Collection[Tensor] = (),
    widened: Widened = Widened(),  # noqa: B008 (immutable)
) -> Plan:
    """Completes a cover. `spans` gives the extent of each tensor on real data, where known.

    `wide_inputs` get 16 bits.
    """
    flow = sensitive.Flow(cover)
    cells = sensitive.recurrent(flow)
    wide = cells | sensitive.normalising(flow)
    wide |= faint.probabilities(flow, spans or {}) | faint.logarithms(flow, spans or {})
    alike = sensitive.shared_inputs(cells, cover)
    forced = dict.fromkeys(sensitive.lopsided(flow, spans or {}) - cells, 16)
    forced.update(dict.fromkeys(faint.first_readers(flow, wide_inputs), 16))
    overflowing = sensitive.overflowing(cover, spans or {})
    if settings.activation_bits == 16:
        forced.update(dict.fromkeys(overflowing, 8))
    measured = widened.steps.difference(overflowing)
    outputs = {step.outputs[0] for step in measured - wide}
    ports = [t.name for t in (*cover.inputs, *cover.outputs) if t in widened.ports]
    cover, widths = assign_widths(cover, settings, wide | measured, forced, widened.ports)
    layers = {s.layer: None for s in cover.steps if s.bits == 16 and s.outputs[0] in outputs}
    cover, ranges, numbers = share_ranges(cover, widths, spans or {}, alike)
    return Plan(
        **vars(cover),
        settings=settings,
        ranges=ranges,
        range_numbers=numbers,
        widened=(*layers, *ports),
        warning=widened.warning,
    )
