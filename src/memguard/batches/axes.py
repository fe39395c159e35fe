"""Where each tensor keeps its rows: on its first axis, on its second, or end to end."""

from dataclasses import dataclass, field

from memguard.batches.fields import Field, Fields
from memguard.batches.layout import unknown_layout
from memguard.batches.names import spell
from memguard.batches.rulers import Evidence, Ruler, fit
from memguard.errors import UnknownLayoutError


@dataclass
class Axes:
    """A tensor in neither table is shared by all rows."""

    batch_axis: dict[Field, int] = field(default_factory=dict)
    #: Tensors whose rows lie end to end, as CTC targets may, each with its lengths.
    flat: dict[Field, Ruler] = field(default_factory=dict)


def find_axes(fields: Fields, rulers: list[Ruler]) -> Axes:
    axes, size = Axes(), fields.size
    vectors = [ruler for ruler in rulers if ruler.size is None]
    time_major, square = [], []
    for array in fields.arrays:
        if array.is_ragged:
            if array.shape[0] != size:
                raise _misfit(fields, array)
        elif ruler := _flat_ruler(array, vectors, fields):
            axes.flat[array] = ruler
        elif array.shape[0] == size:
            axes.batch_axis[array] = 0
            if size > 1 and array.shape[1:2] == (size,):
                square.append(array)
        elif array.shape[1:2] == (size,):
            time_major.append(array)
        elif array.shape[0] != 1:
            raise _misfit(fields, array)

    # Without lengths, (T, B, F) beside B labels cannot be told from (B, T, F) beside T positions.
    if time_major and not any(_runs_along_first_axis(array, vectors) for array in time_major):
        raise _misfit(fields, time_major[0])
    leads = {a: _padding_explained(a, 1, vectors) - _padding_explained(a, 0, vectors) for a in square}
    time_major += [array for array, lead in leads.items() if lead > 0]
    axes.batch_axis.update(dict.fromkeys(time_major, 1))
    for array, lead in leads.items():
        # Rows come first, unless the rest of the batch is in the style of torch's time-major RNNs and CTC loss.
        if lead == 0 and (time_major or (axes.flat and len(array.shape) > 2)):
            raise unknown_layout(fields.batch, f"either of the first two axes of {spell(array.path)} could be its rows")
    return axes


def _flat_ruler(array: Field, vectors: list[Ruler], fields: Fields) -> Ruler | None:
    size, total = fields.size, array.shape[0]
    sums = [ruler for ruler in vectors if ruler.source is not array and ruler.lengths.sum() == total]
    named = [ruler for ruler in sums if ruler.declared and ruler.source.name.stem == array.name.stem]
    if not sums or (total == size and not (named and len(array.shape) == 1)):
        return None
    if array.shape[1:2] == (size,) and (size == 1 or _runs_along_first_axis(array, vectors)):
        return None
    candidates = named or sums
    if len({tuple(ruler.lengths) for ruler in candidates}) > 1:
        raise unknown_layout(fields.batch, f"more than one length vector adds up to the size of {spell(array.path)}")
    return candidates[0]


def _runs_along_first_axis(array: Field, vectors: list[Ruler]) -> bool:
    tight = any(ruler.lengths.max() == array.shape[0] for ruler in vectors)
    return tight or _padding_explained(array, 1, vectors) > 0


def _padding_explained(array: Field, batch_axis: int, vectors: list[Ruler]) -> int:
    """The most padding that any length vector accounts for, if rows lie on ``batch_axis`` and time on the other."""
    fits = (fit(array, batch_axis, 1 - batch_axis, ruler) for ruler in vectors)
    spans = [found.span for found in fits if found and found.evidence is Evidence.EXACT]
    return max((int((array.shape[span.axis] - span.ends + span.starts).sum()) for span in spans), default=0)


def _misfit(fields: Fields, array: Field) -> UnknownLayoutError:
    reason = f"it seems to have {fields.size} rows, and nothing shows which parts of {spell(array.path)} belong to each"
    return unknown_layout(fields.batch, reason)
