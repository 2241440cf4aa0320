"""Real databases that take a frame as a table, and run a query on it."""

import json
import sqlite3

import duckdb
import pandas as pd
import pyarrow as pa

ELSEWHERE = "America/Los_Angeles"  # the sessions' zone, which must change nothing


def quoted(name):
    return '"{}"'.format(name.replace('"', '""'))


def arrow(frame):
    """Return a table in which NaN stays NaN, in float columns."""
    nan_is_null = {name: frame[name].dtype.kind != "f" for name in frame}
    return pa.table({name: pa.array(frame[name], from_pandas=nan_is_null[name]) for name in frame})


class Database:
    def run(self, query):
        cursor = self.connection.execute(query)
        names = [column[0] for column in cursor.description]
        return pd.DataFrame(cursor.fetchall(), columns=names, dtype=object)

    def create(self, name, columns):
        self.connection.execute(f"DROP TABLE IF EXISTS {quoted(name)}")
        self.connection.execute(f"CREATE TABLE {quoted(name)} {columns}")


class DuckDB(Database):
    dialect, schema = "duckdb", "main"

    def __init__(self):
        self.connection = duckdb.connect(config={"autoinstall_known_extensions": False})
        self.connection.execute(f"SET TimeZone = '{ELSEWHERE}'")

    def load(self, name, frame):
        self.connection.register("given", arrow(frame))
        self.create(name, "AS SELECT * FROM given")


class SQLite(Database):
    dialect, schema = "sqlite", "main"

    def __init__(self):
        self.connection = sqlite3.connect(":memory:")

    def load(self, name, frame):
        self.create(name, f"({', '.join(map(quoted, frame))})")
        rows = ([*map(self.cell, row.values())] for row in arrow(frame).to_pylist())
        marks = ", ".join("?" * frame.shape[1])
        self.connection.executemany(f"INSERT INTO {quoted(name)} VALUES ({marks})", rows)

    @staticmethod
    def cell(value):
        if hasattr(value, "total_seconds"):
            return value.total_seconds() / 86_400
        if isinstance(value, list):
            return json.dumps(value)
        return str(value) if hasattr(value, "isoformat") else value


class PostgreSQL(Database):
    dialect, schema = "postgres", "public"

    def __init__(self, options):
        import psycopg

        self.connection = psycopg.connect(**options, autocommit=True)
        self.connection.execute(f"SET TimeZone = '{ELSEWHERE}'")

    def load(self, name, frame):
        table = arrow(frame)
        columns = (f"{quoted(field.name)} {self.type(field.type)}" for field in table.schema)
        self.create(name, f"({', '.join(columns)})")
        with self.connection.cursor().copy(f"COPY {quoted(name)} FROM STDIN") as copy:
            for row in table.to_pylist():
                copy.write_row(list(row.values()))
        self.connection.execute(f"ANALYZE {quoted(name)}")

    @staticmethod
    def type(type):
        if pa.types.is_timestamp(type):
            return "timestamptz" if type.tz else "timestamp"
        starts = {"double": "float8", "float": "real", "int": "bigint", "bool": "boolean"}
        starts |= {"date": "date", "duration": "interval", "list": "float8[]"}
        return next((own for start, own in starts.items() if str(type).startswith(start)), "text")
