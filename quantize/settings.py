"""What the user asks of the plan: widths, the target, and rules for single layers."""

from __future__ import annotations

import dataclasses
import json
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from graph_transforms.errors import suggestion
from graph_transforms.files import user_path, write_atomically
from quantize.errors import QuantizeError
from quantize.targets import TARGETS

WEIGHT_BITS = range(2, 9)  # Stored packed up to 4 bits where the target reads that, else in bytes.
FLOAT16_WEIGHTS = 16
ACTIVATION_BITS = (8, 16)
# Activations that stay float: scaled to 8 bits by each layer as it runs, or never rounded.
FLOAT_ACTIVATIONS = ("dynamic", "float")
BLOCK_SIZES = (32, 64, 128, 256)  # XNNPACK takes multiples of 32.
RECIPE_VERSION = 1
_WEIGHT_CHOICES = (*WEIGHT_BITS, FLOAT16_WEIGHTS)
_ACTIVATION_CHOICES = (*ACTIVATION_BITS, *FLOAT_ACTIVATIONS)


def check_choice(what: str, value: Any, choices: Iterable[Any]) -> None:
    choices = list(choices)
    if value not in choices or isinstance(value, float):
        words = [choice for choice in choices if isinstance(choice, str)]
        hint = suggestion(value, words) if isinstance(value, str) else ""
        listed = ", ".join(map(repr, choices))
        raise QuantizeError(f"{what} is {value!r}, but must be one of {listed}.{hint}")


@dataclasses.dataclass(frozen=True)
class Rule:
    """Settings for the layers in whose name `pattern`, a regular expression, is found.

    The first rule that matches a layer decides. What it leaves as None stays as for the model.
    """

    pattern: str
    weight_bits: int | None = None
    activation_bits: Any = None
    per_channel: bool | None = None
    keep_float: bool = False
    block_size: int | None = None

    def __post_init__(self) -> None:
        try:
            re.search(self.pattern, "")
        except (re.error, TypeError, OverflowError, RecursionError) as error:
            message = f"The rule {self.pattern!r} is not a regular expression: {error}."
            raise QuantizeError(message) from None
        where = f"In the rule {self.pattern!r},"
        check_choice(f"{where} weight_bits", self.weight_bits, [None, *_WEIGHT_CHOICES])
        check_choice(f"{where} activation_bits", self.activation_bits, [None, *_ACTIVATION_CHOICES])
        check_choice(f"{where} block_size", self.block_size, [None, *BLOCK_SIZES])
        check_choice(f"{where} per_channel", self.per_channel, [None, True, False])
        check_choice(f"{where} keep_float", self.keep_float, [True, False])

    def matches(self, name: str) -> bool:
        return re.search(self.pattern, name) is not None

    def to_json(self) -> dict[str, Any]:
        fields = dataclasses.fields(self)
        return {f.name: value for f in fields if (value := getattr(self, f.name)) != f.default}


Rules = Iterable[Rule | Mapping[str, Any] | tuple[str, Any]] | str | os.PathLike[str] | None
_NO_RULE = Rule("")
_BLOCKS_NEED_4_BITS = "LiteRT has blocks only for 4-bit weights, so block_size needs weight_bits=4."


@dataclasses.dataclass(frozen=True)
class Settings:
    weight_bits: int = 8
    activation_bits: Any = 8  # One of ACTIVATION_BITS or FLOAT_ACTIVATIONS.
    per_channel: bool = True
    target: str = "litert"
    rules: tuple[Rule, ...] = ()
    allow_float: bool = False
    # Whether the source's own ops go on computing, as in a `tf.Session` graph. Lowering then uses
    # no pattern whose tensors have no place in that graph.
    in_place: bool = False
    block_size: int | None = None

    def __post_init__(self) -> None:
        check_choice("weight_bits", self.weight_bits, _WEIGHT_CHOICES)
        check_choice("activation_bits", self.activation_bits, _ACTIVATION_CHOICES)
        check_choice("block_size", self.block_size, [None, *BLOCK_SIZES])
        check_choice("per_channel", self.per_channel, [True, False])
        check_choice("target", self.target, TARGETS)
        check_choice("allow_float", self.allow_float, [True, False])
        if self.has_float_activations and not TARGETS[self.target].has_hybrid_kernels:
            raise QuantizeError(
                f"activation_bits={self.activation_bits!r} needs the target 'litert'. "
                f"{self.target!r} has no kernels for it, so give 8 or 16."
            )
        for rule in (_NO_RULE, *self.rules):
            self._check_combination(rule)
        widths = (rule.weight_bits or self.weight_bits for rule in (_NO_RULE, *self.rules))
        if self.block_size and min(widths) > 4:
            raise QuantizeError(_BLOCKS_NEED_4_BITS)

    def _check_combination(self, rule: Rule) -> None:
        where = "" if rule is _NO_RULE else f"In the rule {rule.pattern!r}: "
        bits, mode = rule.weight_bits or self.weight_bits, rule.activation_bits
        if mode and (mode in FLOAT_ACTIVATIONS) != self.has_float_activations:
            kinds = FLOAT_ACTIVATIONS if self.has_float_activations else ACTIVATION_BITS
            raise QuantizeError(
                f"{where}activation_bits is {mode!r}, but with {self.activation_bits!r} for the "
                f"model it must be {kinds[0]!r} or {kinds[1]!r}."
            )
        if bits == FLOAT16_WEIGHTS and not self.has_float_activations:
            raise QuantizeError(
                f'{where}weight_bits is 16, which means float16 and needs activation_bits="float". '
                "Integer weights have 2 to 8 bits."
            )
        if (rule.block_size or self.block_size) and not self.has_float_activations:
            raise QuantizeError(
                f"{where}LiteRT has no full-integer kernel for block_size. Give "
                'activation_bits="dynamic" with it.'
            )
        if rule.block_size and bits > 4:
            raise QuantizeError(where + _BLOCKS_NEED_4_BITS)

    @property
    def has_float_activations(self) -> bool:
        return self.activation_bits in FLOAT_ACTIVATIONS

    @property
    def scheme(self) -> str:
        """Names the kind of file, if it is not a full-integer one."""
        if self.weight_bits == FLOAT16_WEIGHTS:
            return "float16 weights"
        return {"dynamic": "dynamic range", "float": "weight-only"}.get(self.activation_bits, "")

    def rule_for(self, *names: str) -> Rule:
        """Returns the first rule that matches any of a layer's node names, or an empty one."""
        return next((rule for rule in self.rules if any(map(rule.matches, names))), _NO_RULE)


def read_rules(rules: Rules) -> tuple[Rule, ...]:
    """Takes Rules, dicts of their fields, (pattern, dict or "float") pairs, or a recipe's path."""
    if isinstance(rules, str | os.PathLike):
        return load_recipe(rules)
    if rules is None:
        return ()
    if not isinstance(rules, Iterable) or (isinstance(rules, Mapping) and "pattern" in rules):
        return (_as_rule(rules),)
    return tuple(map(_as_rule, rules.items() if isinstance(rules, Mapping) else rules))


def _as_rule(rule: Any) -> Rule:
    if isinstance(rule, Rule):
        return rule
    if isinstance(rule, tuple | list) and len(rule) == 2:
        fields = {"keep_float": True} if rule[1] == "float" else rule[1]
        rule = {"pattern": rule[0], **fields} if isinstance(fields, Mapping) else rule
    if not isinstance(rule, Mapping) or "pattern" not in rule:
        raise QuantizeError(
            f"{rule!r} is not a rule. Write one like {{'pattern': 'dense', 'weight_bits': 4}}."
        )
    for key in rule:
        check_choice("A rule's key", key, (field.name for field in dataclasses.fields(Rule)))
    return Rule(**rule)


def load_recipe(path: str | os.PathLike[str]) -> tuple[Rule, ...]:
    """Reads rules from a JSON file: `{"version": 1, "rules": [...]}`, or the list alone."""
    try:
        recipe = json.loads(user_path(path).read_bytes())
        recipe = recipe if isinstance(recipe, dict) else {"rules": recipe}
        for key in recipe:
            check_choice("A recipe's key", key, ["version", "rules"])
        check_choice("The recipe's version", recipe.get("version", 1), [RECIPE_VERSION])
        if not isinstance(recipe.get("rules"), list):
            raise QuantizeError('It needs a list under "rules".')
        return tuple(map(_as_rule, recipe["rules"]))
    except (ValueError, RecursionError) as error:
        raise QuantizeError(f"{os.fspath(path)} is not a valid JSON recipe. {error}") from None


def save_recipe(rules: Rules, path: str | os.PathLike[str]) -> None:
    recipe = {"version": RECIPE_VERSION, "rules": [rule.to_json() for rule in read_rules(rules)]}
    text = json.dumps(recipe, indent=2, default=lambda number: number.item())  # NumPy's.
    write_atomically(path, text.encode() + b"\n")
