"""A digest that tells whether a dataset is the one that a checkpoint was made from."""

import hashlib
import json

from dgd.data import census
from dgd.rows.source import Source, digest_of_tile
from dgd.rows.views import View


def fingerprint(source: Source) -> str:
    schema, layout = source.schema, source.layout()
    facts = [
        [schema.n_features, schema.names, schema.n_targets, schema.weighted, schema.dtype.name],
        [schema.target_names, list(schema.levels)],
        [layout.n_rows, len(layout.chunks), len(layout.blocks)],
        source.identity(),
    ]
    if isinstance(source, View) or source.graph():
        # A function's code does not say what its variables held, but its results do.
        tiles = census.sample_rows(source)
        facts.append([digest_of_tile(tile) for tile in tiles])
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()
