"""A batch from each of several loaders, as Lightning's ``CombinedLoader`` gives them. They may differ in size."""

from collections.abc import Callable, Sequence
from typing import Any

from memguard.batches.layout import Reader, ReadingLayout, unknown_layout
from memguard.batches.signature import Example, Extent, Signature
from memguard.batches.tensors import Kind, children, kind, rebuild


class CombinedLayout(ReadingLayout):
    """Row i holds row i of each batch that has one. A batch of which no row is taken is None, as at a loader's end.

    Nothing in a batch shows that its parts are independent of each other, so ``stands_alone`` has to say so of each.
    """

    def __init__(
        self,
        signature_of: Callable[[Any], Signature],
        reader_of: Callable[[Any], Reader],
        stands_alone: Callable[[Any], bool],
    ) -> None:
        self._signature_of, self._reader_of, self._stands_alone = signature_of, reader_of, stands_alone

    def matches(self, batch: Any) -> bool:
        if kind(batch) not in (Kind.MAPPING, Kind.SEQUENCE):
            return False
        parts = _parts(batch).values()
        return bool(parts) and all(map(self._stands_alone, parts))

    def signature(self, batch: Any) -> Signature:
        signatures = [self._signature_of(part) for part in _parts(batch).values()]
        sizes = map(max, zip(*((each.batch_size, each.frames, each.tokens) for each in signatures), strict=True))
        unit = max(signatures, key=lambda signature: signature.frames).unit
        terms = [sum(column) for column in zip(*(signature.terms for signature in signatures), strict=True)]
        return Signature(*sizes, unit=unit).with_terms(terms)

    def reader(self, batch: Any) -> Reader:
        if not (parts := _parts(batch)):
            raise unknown_layout(batch, "it is empty")
        return _CombinedReader(batch, {key: self._reader_of(part) for key, part in parts.items()})


class _CombinedReader:
    def __init__(self, batch: Any, readers: dict[Any, Reader]) -> None:
        self._batch, self._readers = batch, readers
        self._examples = {key: reader.examples() for key, reader in readers.items()}
        self.can_keep_padding = all(reader.can_keep_padding for reader in readers.values())

    def examples(self) -> list[Example]:
        size = max(map(len, self._examples.values()))
        return [
            _joined({key: rows[row] for key, rows in self._examples.items() if row < len(rows)}) for row in range(size)
        ]

    def take(self, rows: Sequence[int], *, trims_start: bool = True, trims: bool = True) -> Any:
        taken = dict.fromkeys(key for key, _ in children(self._batch))
        for key, reader in self._readers.items():
            if own := [row for row in rows if row < len(self._examples[key])]:
                taken[key] = reader.take(own, trims_start=trims_start, trims=trims)
        return rebuild(self._batch, taken)


def _parts(batch: Any) -> dict[Any, Any]:
    return {key: part for key, part in children(batch) if part is not None}


def _joined(examples: dict[Any, Example]) -> Example:
    each = examples.values()
    extents = tuple(
        extent._replace(source=(key, extent.source))
        for key, example in examples.items()
        for extent in example.extents or [Extent((example.frames,), example.tokens)]
    )
    name = "+".join(example.id for example in each if example.id is not None) or None
    frames, tokens = max(example.frames for example in each), sum(example.tokens for example in each)
    return Example(frames, tokens, name, sum(example.segments for example in each), extents=extents)
