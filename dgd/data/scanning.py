"""The rows of files or of a query: which of their pieces to read, where, and with what index."""

import warnings
from collections.abc import Iterator, Sequence
from copy import copy
from functools import partial, reduce
from typing import Any, Self

from dask.system import CPU_COUNT

from dgd.engine.executors import current_client
from dgd.engine.leases import once_a_call
from dgd.engine.reach import out_of_reach
from dgd.engine.runner import Runner
from dgd.engine.tree import merge
from dgd.formats.tables.decoding import Decoder
from dgd.formats.tables.index import Census, Index, Indexed, Places, is_large, working_bytes
from dgd.formats.tables.levels import CodeTable, tables_of
from dgd.formats.tables.reading import KeptPieces, PieceReader
from dgd.formats.tables.rows import TableRows
from dgd.formats.tables.sequence import tiles_in_order
from dgd.formats.tables.table import Division, Memo, Piece
from dgd.formats.tables.unindexed import Counting, Unindexed
from dgd.formats.tables.uses import Codes, by_position
from dgd.rows import Floats, Grid, Layout, Levels, Reduction, Schema, Source, Tile
from dgd.rows.source import Condition
from dgd.stats.counts import Gaps
from dgd.values.column import Column
from dgd.values.vocabulary import Vocabulary

_CELLS_BYTES = 2**16  # of a labelled column, as a guess


class Scanned(TableRows):
    """Its index has the rows of each piece, and the levels. Text is kept as it is counted."""

    _empty_rows = False
    _conditions: Sequence[Condition] = ()
    _numbered = False

    @property
    def gaps(self) -> Gaps | None:
        """The missing values, if a pass without an index has counted them in this process."""
        n_pieces, found = self._memo.get("gaps", (None, ()))
        return reduce(merge, found.values(), Gaps()) if len(found) == n_pieces else None

    def pruned(self, conditions: Sequence[Condition], numbered: bool) -> Self:
        other = copy(self)
        other._conditions, other._numbered = conditions, numbered  # noqa: SLF001
        return other

    def with_empty_rows(self) -> Self:
        plan = _Plan(self)
        census = plan.known.get(plan.census_key)
        if not plan.has_text or (census and not census.has_empty_rows):
            return self
        other = copy(self)
        other._empty_rows = True  # noqa: SLF001
        return other

    @property
    def client(self) -> Any:
        """The client of the cluster whose workers read the files, if there is one."""
        return (client := current_client()) and (None if _Plan(self).in_process else client)

    @property
    def is_indexed(self) -> bool:
        return self._memo.get("stamps", ()) == self.table.stamps()

    def scan(self, all_levels: bool = False) -> Iterator[Tile] | None:
        plan = _Plan(self)
        if not plan.would_keep or (current_client() and not plan.in_process):
            return None
        return self._scan(_Plan(self, cuts_text=False), all_levels and bool(plan.decoder.labelled))

    def unindexed(self) -> Source | None:
        if self.schema.levels or self.schema.target_levels is not None:
            return None
        if not (plan := _Plan(self)).would_keep:
            return None
        return Unindexed(self.schema, plan.reads, plan.live, plan.in_process, self._new_gaps(plan))

    def indexed(self) -> Indexed:
        plan = _Plan(self)
        key = "index", plan.stamps, plan.census_key
        if key not in self._memo:
            self._memo[key] = self._index(plan)
            self._memo.update({} if self._conditions else {"stamps": plan.stamps})
        schema, index, blocks, large = self._memo[key]
        working = working_bytes(plan.reads, plan.live)
        layout = Layout(blocks, blocks, working, plan.in_process, worth_caching=True)
        schema = schema.changed(carried=self.schema.carried)
        identity = partial(self.table.identity, plan.stamps)
        return Indexed(schema, plan.reads, index, layout, large, identity, self)

    def _index(self, plan: "_Plan") -> tuple[Schema, Index, Grid, set[int]]:
        census, tables = self._levels(plan, keeps=True)
        counted = (census.n_rows[at] for at in range(len(plan.live)))
        sizes = [_size(piece, 0 if piece.pruned else next(counted)) for piece in plan.pieces]
        pieces = [piece for piece, size in zip(plan.pieces, sizes, strict=True) if size]
        by_name = dict(zip(plan.decoder.labelled, tables, strict=True))
        index = Index(self.table, pieces, Grid.of_sizes(sizes), by_name, self._empty_rows)
        schema = self._with_levels([each.levels for each in tables])
        blocks = index.blocks(self.selection.schema.row_bytes, plan.reads.batch_rows)
        return schema.changed(place_of_row=Places(index)), index, *blocks

    def _levels(self, plan: "_Plan", keeps: bool) -> tuple[Census, list[CodeTable]]:
        """Count the rows that footers do not, and name the levels."""
        labelled = plan.decoder.labelled
        census = plan.known.get(plan.census_key) or Census.zero(labelled)
        if plan.census_key not in plan.known and plan.live and (labelled or plan.has_text):
            source = Counting(self.schema, plan.reads, plan.live, plan.in_process, Memo(), keeps)
            start, nbytes = partial(Census.zero, labelled), _CELLS_BYTES * len(labelled)
            with Runner(source, title="reading") as runner:
                census = runner.reduce(Reduction("index", start, Census.add, nbytes))
            plan.known[plan.census_key] = census
        return census, list(map(CodeTable, census.cells, self._vocabularies(labelled)))

    def _scan(self, plan: "_Plan", all_levels: bool) -> Iterator[Tile]:
        vocabularies, gaps = self._vocabularies(plan.decoder.labelled), Gaps()
        known = self._levels(plan, keeps=False)[1] if all_levels else []
        schema = self._with_levels([each.levels for each in known]) if known else self.schema

        def by_all_levels(distinct: Sequence[Column]) -> tuple[Schema, list[Any]]:
            return schema, tables_of(known, distinct)

        def by_own_levels(distinct: Sequence[Column]) -> tuple[Schema, list[Floats]]:
            codes = [Codes() for _ in vocabularies]
            tables = list(map(Codes.table, codes, map(Vocabulary.labels, vocabularies, distinct)))
            return self._with_levels([each.levels for each in codes]), tables

        for tile in tiles_in_order(
            plan.reads, plan.pieces, by_all_levels if known else by_own_levels
        ):
            gaps.add(tile)
            yield tile
        list(map(Vocabulary.settle, vocabularies))  # it raises for what only all cells show
        if not (self._empty_rows or self._conditions):
            self._memo["gaps"] = 1, {0: gaps}

    def _new_gaps(self, plan: "_Plan") -> Memo:
        """Return where a pass is to note the missing values of each piece."""
        found = Memo()
        if not (self._empty_rows or self._conditions or self.gaps):
            self._memo["gaps"] = len(plan.live), found
        return found

    def _vocabularies(self, labelled: Sequence[str]) -> list[Vocabulary]:
        return [Vocabulary(name, self.roles.known(name), self.roles.untyped) for name in labelled]

    def _with_levels(self, levels: Sequence[Levels]) -> Schema:
        names = (use.name for use in self.selection.uses if use.labelled)
        by_name = dict(zip(names, levels, strict=True))
        labels = None if self.schema.target_levels is None else levels[-1]
        return self.schema.changed(
            levels=by_position(self.selection.features, by_name), target_levels=labels
        )


def _size(piece: Piece, counted: int) -> int:
    return counted if piece.n_rows is None else piece.n_rows


class _Plan:
    """How to read a source's table as it is now. `known` is shared by all who read that version."""

    def __init__(self, source: Scanned, cuts_text: bool = True) -> None:
        table, selection, schema = source.table, source.selection, source.schema
        names = [use.name for use in selection.uses]
        names += [*(need.name for need in schema.carried), *schema.kept]
        self._table = table
        self.stamps = once_a_call(table.stamps) if table.files else table.stamps(names)
        if table.memo.get("stamps", ()) != self.stamps:
            table.memo.update(stamps=self.stamps, known={"kept": KeptPieces()})
        self.known = known = table.memo["known"]
        if (selected := ("selection", repr(selection.uses))) not in known:
            known[selected] = selection.settled(table)
        all_columns, empty_rows = source.roles.features is None, source._empty_rows  # noqa: SLF001
        self.decoder = decoder = Decoder(known[selected], all_columns, empty_rows)
        conditions, numbered = source._conditions, source._numbered  # noqa: SLF001
        division = Division(decoder.batch_rows, conditions, numbered, cuts_text)
        key = repr([each.identity() for each in conditions]), division.n_rows, numbered, cuts_text
        if key not in known:
            known[key] = table.pieces(self.stamps, division)
        self.pieces: list[Piece] = known[key]
        self.live = [piece for piece in self.pieces if not piece.pruned]
        self.has_text = any(piece.n_rows is None for piece in self.live)
        self.census_key = key, tuple(decoder.labelled), empty_rows
        threads = max(CPU_COUNT // max(len(self.live), 1), 1)
        self.reads = PieceReader(
            table, decoder, schema.carried, known["kept"], division.n_rows, threads
        )

    @property
    def would_keep(self) -> bool:
        """Whether a pass with an index would put rows in a spill file that are not there yet."""
        total, most = sum(piece.n_rows or 0 for piece in self.live), self.reads.batch_rows
        kept = (p for p in self.live if p.n_rows is None or is_large(p.n_rows, total, most))
        return any(self.reads.blocks(piece) is None for piece in kept)

    @property
    def in_process(self) -> bool:
        """Whether the rows must be read here. If a cluster is in use, a warning says so once."""
        table = self._table
        checked = getattr(table, "fixed", None)  # when its job was submitted
        if checked or not table.files or (client := current_client()) is None:
            return table.in_process
        if (key := ("reach", client.id)) not in self.known:
            self.known[key] = fault = out_of_reach(client, table.locations(), self.stamps)
            if fault:
                warnings.warn(
                    f"The files are read by this process, not by the cluster: {fault}. Put them "
                    "on storage that all workers share.",
                    stacklevel=2,
                )
        return bool(self.known[key])
