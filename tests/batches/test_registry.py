import subprocess
import sys

import pytest
import torch

from memguard import Example, Layout, Signature, register_layout, signature_of, split_batch
from memguard.batches import registry
from memguard.errors import UnknownLayoutError


class Words(Layout):
    def matches(self, batch):
        return isinstance(batch, str)

    def examples(self, batch):
        return [Example(len(word)) for word in batch.split()]

    def take(self, batch, rows):
        return " ".join(batch.split()[row] for row in rows)


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_layouts", list(registry._layouts))


@pytest.mark.parametrize("layout", [Words, Words()])
def test_three_methods_make_a_layout(layout):
    assert register_layout(layout) is layout
    assert signature_of("a quick ox jumped") == Signature(4, 6)
    assert split_batch("a quick ox jumped", 2) == ["quick jumped", "a ox"]


def test_a_users_layout_cannot_keep_padding():
    register_layout(Words)
    for reader in (registry.reader_of("an ox"), registry.reader_of(["an ox", torch.ones(2, 3)], is_combined=True)):
        assert not reader.can_keep_padding
        with pytest.raises(ValueError, match=r"Words\.take trims"):
            reader.take([0], trims=False)


def test_a_registered_layout_comes_before_the_built_in_ones():
    assert signature_of(torch.zeros(2, 3)) == Signature(2, 3)  # It is remembered from here on.

    @register_layout
    class Tensors(Words):
        def matches(self, batch):
            return isinstance(batch, torch.Tensor)

        def examples(self, batch):
            return [Example(99)]

    assert signature_of(torch.zeros(2, 3)) == Signature(1, 99)
    assert registry.examples_of(torch.zeros(2, 3)) == [Example(99)]


@pytest.mark.parametrize("layout", [dict, len, None])
def test_only_layouts_can_be_registered(layout):
    with pytest.raises(TypeError, match=r"subclass of memguard\.Layout"):
        register_layout(layout)


def test_an_unknown_layout_is_described_without_its_contents():
    with pytest.raises(UnknownLayoutError) as caught:
        registry.examples_of({"a": torch.full((5, 3), 777.0), "b": torch.zeros(7, 3), "text": ["secret", "words"]})
    message = str(caught.value)
    assert "{a: float32[5, 3], b: float32[7, 3], text: list[2 x str]}" in message
    assert all(remedy in message for remedy in ("signature_fn=", "split_fn=", "register_layout"))
    assert "secret" not in message
    assert "777" not in message


@pytest.mark.parametrize("pieces", [0, -1, 1.5, "2", True, None])
def test_bad_numbers_of_microbatches(pieces):
    with pytest.raises(ValueError, match="Give a whole number, 1 or more"):
        split_batch(torch.zeros(4, 3), pieces)


@pytest.mark.parametrize("rows", [[], [4], [-1]])
def test_bad_rows(rows):
    with pytest.raises(ValueError, match="rows 0 to 3"):
        registry.take(torch.zeros(4, 3), rows)


def test_no_toolkit_is_imported_to_handle_a_batch():
    code = "import sys, memguard.batches.registry, memguard.batches.stored; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"lhotse", "transformers", "lightning", "pytorch_lightning"} & set(modules)
