"""What memguard uses of torchmetrics. It never imports the package, as any model that has a metric already has."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


def metric_classes() -> tuple[type, ...]:
    package = sys.modules.get("torchmetrics")
    return (package.Metric, package.MetricCollection) if package else ()


@contextmanager
def ungrouped(modules: Iterable[Any]) -> Iterator[None]:
    """Keep the ``MetricCollection``s among ``modules`` from forming their compute groups.

    A collection groups for good the metrics that agree at its first update, as they may on few rows.
    """
    package = sys.modules.get("torchmetrics")
    with ExitStack() as undo:
        for module in modules:
            if package and isinstance(module, package.MetricCollection) and not module._groups_checked:
                undo.callback(setattr, module, "_enable_compute_groups", module._enable_compute_groups)
                module._enable_compute_groups = False
        yield
