"""What every layer knows of data. The others import these types from here."""

from dgd.rows.arrays import Array, Floats, Indices, Positions
from dgd.rows.grid import Grid
from dgd.rows.reduction import Collected, Passes, Reduction, Total
from dgd.rows.schema import Schema
from dgd.rows.source import Layout, Read, Reading, Source
from dgd.rows.sparse import SparseRows
from dgd.rows.tile import Tile
from dgd.rows.views import Step, View
from dgd.values.fields import Levels
