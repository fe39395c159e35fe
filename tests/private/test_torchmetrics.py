"""The private names of torchmetrics, on the real library."""

import pytest
import torch
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassAccuracy

from memguard.private.torchmetrics import metric_classes, ungrouped


@pytest.mark.parametrize(("is_held_back", "groups"), [(False, 1), (True, 2)])
def test_metrics_that_agree_on_few_rows_are_not_grouped(is_held_back, groups):
    metrics = MetricCollection({f"top{k}": MulticlassAccuracy(4, top_k=k, average="micro") for k in (2, 3)})
    scores = torch.tensor([[0.4, 0.3, 0.2, 0.1]])
    with ungrouped(metrics.modules() if is_held_back else ()):
        metrics.update(scores, torch.tensor([0]))
    metrics.update(scores, torch.tensor([2]))
    assert len(metrics.compute_groups) == groups
    assert all(isinstance(each, metric_classes()) for each in (metrics, metrics["top2"]))


def test_a_collection_forms_its_groups_afterwards():
    metrics = MetricCollection({name: MulticlassAccuracy(4) for name in "ab"})
    with ungrouped([metrics]):
        pass
    metrics.update(torch.tensor([1]), torch.tensor([1]))
    assert len(metrics.compute_groups) == 1
