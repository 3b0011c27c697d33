"""Every fact about a runtime. Each module of `runtimes` defines one target, as `TARGET`.

Nothing here imports TensorFlow, so the command line can list the targets at once.
"""

import importlib
import pkgutil

from quantize.targets import runtimes
from quantize.targets.target import Target

TARGETS: dict[str, Target] = {
    target.name: target
    for target in (
        importlib.import_module(f"{runtimes.__name__}.{module.name}").TARGET
        for module in pkgutil.iter_modules(runtimes.__path__)
    )
}
