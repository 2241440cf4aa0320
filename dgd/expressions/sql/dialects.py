"""What differs between databases: how each reads a column, and what its queries may hold.

Each template is in the database's own SQL, with `a` for the column. A model does not know the
types of a table's columns, so a template must be valid for all that it may meet.
"""

from dataclasses import dataclass

_OFFSET = "':[0-9][0-9]([.][0-9]+)? ?(Z|UTC|[-+][0-9:]+)$'"
_NUMBER = "'^[-+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([eE][-+]?[0-9]+)?$'"
_TRY_NUMBER = "TRY_CAST(CAST(a AS STRING) AS DOUBLE)"  # through text, float32's 0.1 is 0.1
_SQLITE_NUMBER = (
    "CASE WHEN TYPEOF(a) = 'integer' OR CAST(a AS REAL) = a THEN CAST(a AS REAL) END"  # not ''
)


@dataclass(frozen=True)
class Dialect:
    name: str  # sqlglot's
    entry: str  # of a list, which counts from {0} or from {1}
    has_zone: str  # whether a timestamp is an instant, and not a time on some clock
    seconds: str  # since 1970, where `b` is `has_zone`. A time without a zone counts as in UTC
    duration: str  # in seconds
    number: str = "CAST(a AS DOUBLE)"
    label_number: str = _TRY_NUMBER  # the number that a label spells, or NULL
    text: str = "CAST(a AS TEXT)"
    sortable: str = "a"  # text that compares by code point
    infinity: str = "CAST('inf' AS DOUBLE)"
    has_decimal_literals: bool = False  # even 1e0 is no double
    # The end of a subquery that the planner would otherwise paste into each use of its columns.
    fence: str = ""
    has_row_order: bool = False  # which a join may change
    longest: int | None = None  # query, in characters
    not_in_names: tuple[str, ...] = ()
    variable: str | None = None  # starts a substitution, even inside quotes


_ALL = (
    Dialect(
        "duckdb",
        entry="a[{1}]",
        has_zone="TYPEOF(a) IN ('TIMESTAMP WITH TIME ZONE', 'TIMESTAMPTZ_NS') OR "
        f"(TYPEOF(a) = 'VARCHAR' AND REGEXP_MATCHES(CAST(a AS TEXT), {_OFFSET}))",
        seconds="CASE WHEN b THEN EPOCH(TRY_CAST(a AS TIMESTAMPTZ)) "
        "ELSE EPOCH(TRY_CAST(a AS TIMESTAMP)) END",
        duration="EPOCH(CAST(a AS INTERVAL))",
        has_row_order=True,
    ),
    Dialect(
        "sqlite",
        entry="JSON_EXTRACT(a, '$[{0}]')",
        has_zone="LTRIM(SUBSTR(a, 17), ':.0123456789') <> ''",
        # Its own functions round to milliseconds, so the fraction is read apart.
        seconds="CAST(STRFTIME('%s', SUBSTR(a, 1, 19) || LTRIM(SUBSTR(a, 20), '.0123456789')) "
        "AS REAL) + CASE WHEN SUBSTR(a, 20, 1) = '.' THEN CAST(SUBSTR(a, 20) AS REAL) ELSE 0 END",
        duration=f"{_SQLITE_NUMBER} * 86400",
        number=_SQLITE_NUMBER,
        label_number=_SQLITE_NUMBER,
        infinity="9e999",
        fence="LIMIT -1 OFFSET 0",
    ),
    Dialect(
        "postgres",
        entry="a[{1}]",
        has_zone=f"CAST(PG_TYPEOF(a) AS TEXT) = 'timestamp with time zone' OR "
        f"CAST(a AS TEXT) ~ {_OFFSET}",
        seconds="CAST(CASE WHEN b THEN EXTRACT(EPOCH FROM CAST(a AS TIMESTAMPTZ)) "
        "WHEN CAST(a AS TEXT) <> '' THEN EXTRACT(EPOCH FROM CAST(a AS TIMESTAMP)) END "
        "AS DOUBLE PRECISION)",
        duration="CAST(EXTRACT(EPOCH FROM CAST(a AS INTERVAL)) AS DOUBLE PRECISION)",
        label_number=f"CASE WHEN CAST(a AS TEXT) ~ {_NUMBER} "
        "THEN CAST(CAST(a AS TEXT) AS DOUBLE PRECISION) END",
        sortable='a COLLATE "C"',
        has_decimal_literals=True,
        fence="OFFSET 0",
        has_row_order=True,
    ),
    Dialect(
        "spark",
        entry="GET(a, {0})",
        has_zone=f"TYPEOF(a) = 'timestamp' OR CAST(a AS STRING) RLIKE {_OFFSET}",
        seconds="CASE WHEN b THEN UNIX_MICROS(TRY_CAST(a AS TIMESTAMP)) ELSE TIMESTAMPDIFF("
        "MICROSECOND, CAST('1970-01-01' AS TIMESTAMP_NTZ), TRY_CAST(a AS TIMESTAMP_NTZ)) END / 1e6",
        duration="CAST(CAST(CAST(a AS INTERVAL SECOND) AS DECIMAL(38, 6)) AS DOUBLE)",
        not_in_names=("${",),
        variable="${",
    ),
    Dialect(
        "bigquery",
        entry="a[SAFE_OFFSET({0})]",
        has_zone=f"REGEXP_CONTAINS(CAST(a AS STRING), {_OFFSET})",
        seconds="UNIX_MICROS(SAFE_CAST(a AS TIMESTAMP)) / 1e6",
        duration="EXTRACT(DAY FROM a) * 86400 + EXTRACT(HOUR FROM a) * 3600 + EXTRACT(MINUTE FROM "
        "a) * 60 + EXTRACT(SECOND FROM a) + EXTRACT(MICROSECOND FROM a) / 1e6",
        label_number="SAFE_CAST(CAST(a AS STRING) AS FLOAT64)",
        longest=1_024_000,
        not_in_names=("`", "\\", "\n", "\r"),
    ),
    Dialect(
        "snowflake",
        entry="GET(a, {0})",
        has_zone=f"REGEXP_INSTR(CAST(a AS VARCHAR), {_OFFSET}) > 0",
        seconds="CAST(CASE WHEN b THEN DATE_PART(EPOCH_MICROSECOND, CAST(a AS TIMESTAMP_TZ)) "
        "ELSE DATE_PART(EPOCH_MICROSECOND, CAST(a AS TIMESTAMP_NTZ)) END AS DOUBLE) / 1e6",
        duration="CAST(a AS DOUBLE) * 86400",
        has_decimal_literals=True,
    ),
)
DIALECTS = {each.name: each for each in _ALL}
