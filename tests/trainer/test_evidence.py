"""What a real run's dumps say, and what they keep to themselves."""

import pytest
import torch
from torch import nn

from memguard import MemGuard, load_dump
from memguard.batches.registry import examples_of
from tests.toy import Toy, collate, dumps, events, fit, loader, too_many, trainer

ALIKE = [(60, 8)] * 400


class Keeps(Toy):
    def __init__(self):
        super().__init__()
        self.kept = []

    def validation_step(self, batch, batch_idx):
        self.loss(batch)
        self.kept.append(torch.zeros(60_000))


def test_a_leak_in_validation_is_a_leak_and_blames_no_example(tmp_path):
    guard = MemGuard(memory_limit="6MiB", max_offload_bytes="1MiB")
    with pytest.raises(torch.OutOfMemoryError):
        trainer(tmp_path, guard).validate(Keeps(), loader(ALIKE, 4), verbose=False)
    last = max(map(load_dump, dumps(tmp_path)), key=lambda dump: dump.incident.batch_idx)
    assert last.incident.batch_idx > 20
    assert (last.incident.stage, last.diagnosis.cause, last.culprits) == ("validate", "leak", ())


class WithEncoder(Toy):
    """The encoder's 4 MiB would be 16 with gradients and Adam's state."""

    def __init__(self, *, trains_it):
        super().__init__(optimizer="adam", spike=too_many(3, "forward"))
        self.encoder, self.trains_it = nn.Linear(1024, 1024), trains_it

    def loss(self, batch):
        with torch.set_grad_enabled(self.trains_it):
            extra = self.encoder(torch.zeros(1024)).sum()
        return super().loss(batch) + extra


def test_parameters_that_get_no_gradient_do_not_make_a_model_too_large(tmp_path):
    guard = fit(tmp_path, WithEncoder(trains_it=False), loader(ALIKE[:24]), limit="12MiB")
    assert (guard.stats.examples, guard.stats.skipped_examples) == (24, 0)
    assert "static" not in {event["cause"] for event in events(tmp_path, "oom")}
    assert load_dump(dumps(tmp_path)[0]).incident.footprint.total_bytes < 5 * 2**20


def test_but_those_that_do_are_named_as_the_cause(tmp_path):
    model = WithEncoder(trains_it=True)
    model.spike = None
    with pytest.raises(torch.OutOfMemoryError):
        fit(tmp_path, model, loader(ALIKE[:24]), "12MiB", {"offload": False})
    assert [load_dump(path).diagnosis.cause for path in dumps(tmp_path)] == ["static"]


def test_metadata_leaves_out_what_an_error_quotes(tmp_path):
    class Quotes(Toy):
        def loss(self, batch):
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory\n[extra info] MonoCut(text='SECRET')")

    with pytest.raises(RuntimeError):
        fit(tmp_path, Quotes(), loader(ALIKE), guard={"dump_contents": "metadata"})
    assert load_dump(dumps(tmp_path)[0]).incident.error.message == "DefaultCPUAllocator: can't allocate memory"


@pytest.mark.parametrize(
    ("fields", "ids"),
    [
        ({"utt": ["a b", "c"], "id": ["1", "2"]}, ["1", "2"]),
        ({"utt": ["some words", "more"]}, [None, None]),
        ({"utt": ["你好", "再见"]}, [None, None]),
        ({"keys": ["u1", "u2"]}, ["u1", "u2"]),
    ],
)
def test_a_transcript_is_not_taken_for_an_id(fields, ids):
    batch = collate([(torch.zeros(5, 8), torch.ones(2, dtype=torch.long), 0)] * 2)
    del batch["ids"]
    assert [example.id for example in examples_of(batch | fields)] == ids


def test_a_dump_with_damaged_data_is_refused(tmp_path):
    fit(tmp_path, Toy(spike=too_many(3, "forward")), loader(ALIKE[:8]))
    (path,) = dumps(tmp_path)
    data = path.read_bytes()
    place = data.index(load_dump(path).batch["features"][0, 0].numpy().tobytes())
    path.write_bytes(data[:place] + bytes(32) + data[place + 32 :])
    with pytest.raises(ValueError, match="is damaged"):
        load_dump(path)
