"""The `quantize` command. TensorFlow is imported only once the command line has been accepted."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from absl import flags

from graph_transforms import commands
from graph_transforms.errors import suggestion
from quantize.cli import compare, convert, demo, inspect

_COMMANDS = {"demo": demo, "convert": convert, "inspect": inspect, "compare": compare}
_USAGE = """
usage: quantize COMMAND [flags]

{commands}

`quantize COMMAND --help` lists a command's flags.
""".format(commands="\n".join(f"  {name:9}{module.__doc__}" for name, module in _COMMANDS.items()))


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status. `argv` starts with the program's name."""
    arguments = list(sys.argv if argv is None else argv)[1:]
    name = arguments[0] if arguments else ""
    values = flags.FlagValues()
    if name not in _COMMANDS:

        def refuse(_: list[str]) -> None:
            problem = f"{name!r} is not a command." if name else "A command must be given."
            hint = suggestion(name, _COMMANDS) or f" Choose from {', '.join(_COMMANDS)}."
            raise commands.UsageError(problem + hint)

        wants_help = name in ("help", "-h", "-help", "--help")
        return commands.run(refuse, values, _USAGE, ["quantize", *["--help"] * wants_help])
    command = _COMMANDS[name]
    command.define(values)

    def run(extra: list[str]) -> int | None:
        if extra:
            raise commands.UsageError(
                f"Unexpected argument {extra[0]!r}. Write flags as --name=value, and quote values "
                "with spaces."
            )
        return command.run(values)

    return commands.run(run, values, command.USAGE, [f"quantize {name}", *arguments[1:]])
