"""Stream a model's predictions to a file, beside the columns that are kept."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from dgd.data import matching
from dgd.data.arguments import as_table
from dgd.data.census import in_sequence
from dgd.data.dataset import listed
from dgd.data.named import Carried, Named
from dgd.errors import DataError
from dgd.fitting.model import FittedModel
from dgd.fitting.predict import Counts, Output, Predictor, prediction
from dgd.formats.predictions import Columns, write_columns
from dgd.rows import Tile
from dgd.storage.location import Location
from dgd.values.column import Column


def write(
    model: FittedModel, X: Any, location: Location, keep: Sequence[str] | None, unknown: str
) -> Counts:
    """Write a row for each row of X."""
    wanted = model.columns.changed(n_targets=0, target_names=None)
    given = as_table(X, wanted)
    keep = list(dict.fromkeys(given.schema.kept if keep is None else listed(keep) or ()))
    outputs = {"prediction": prediction(model)}
    if model.design.classes:
        outputs["probability"] = Output(model.family.mean)
    if taken := set(keep) & set(outputs):
        raise DataError(
            f"The output has a column {taken.pop()!r} of its own, so it cannot be kept."
        )
    kept, total = Carried(keep), Counts()
    data = model.prepare(given, target=False, before=kept.view)
    matching.require_other_place(data, location)
    targets = model.columns.target_names
    columns_of = partial(_columns, Predictor(model, unknown, "nan"), outputs, kept.named, targets)

    def pieces() -> Iterator[Columns]:
        for columns, counts in in_sequence(data.unread.with_empty_rows(), columns_of):
            total.merge(counts)
            yield columns
        if not total.n_rows:
            types = dict.fromkeys(keep, pa.string()) | dict.fromkeys(outputs, pa.float64())
            yield {name: Column(pa.array([], type)) for name, type in types.items()}

    write_columns(location, pieces())
    return total


def _columns(
    predictor: Predictor,
    outputs: dict[str, Output],
    kept: dict[str, Named],
    targets: Sequence[str] | None,
    tile: Tile,
) -> tuple[Columns, Counts]:
    values, counts = predictor(tile)
    gaps = np.isnan(values[:, 0])
    columns = {name: each.column(tile) for name, each in kept.items()}
    for name, output in outputs.items():
        converted = output.convert(np.where(gaps[:, None], 0.0, values)).reshape(len(values), -1)
        suffixes = [f"_{each}" for each in targets or range(converted.shape[1])]
        for suffix, own in zip(suffixes if len(suffixes) > 1 else [""], converted.T, strict=True):
            columns[name + suffix] = Column(pa.array(own, mask=gaps if gaps.any() else None))
    return columns, counts
