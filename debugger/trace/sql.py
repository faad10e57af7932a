"""SQL over a run, by DuckDB. It is given no access to files or to the network."""

import datetime
import decimal
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import duckdb
import numpy as np

from eagerdbg.errors import EagerdbgError
from eagerdbg.trace.columns import Column
from eagerdbg.trace.model import Json
from eagerdbg.trace.trace import Trace
from eagerdbg.trace.views import TABLES, Views

_FETCHED_ROWS = 4096
# DuckDB would also list the temporary tables that ours are views of.
_SHOW_TABLES = re.compile(r"(?i)\s*show\s+(all\s+)?tables[\s;]*")
_OWN_TABLES = "SELECT table_name AS name FROM information_schema.tables WHERE table_catalog != 'temp' ORDER BY 1"
_PLAIN = {bool, int, float, str, type(None)}


def connect(traces: Sequence[Trace], tables: Iterable[str], files: bool = False) -> duckdb.DuckDBPyConnection:
    """A database in which each of these tables has the rows of all the processes."""
    spill = tempfile.TemporaryDirectory(prefix="eagerdbg-")  # DuckDB makes it again if it needs it, and removes it.
    spill.cleanup()
    connection = duckdb.connect(
        config={"autoinstall_known_extensions": False, "autoload_known_extensions": False, "temp_directory": spill.name}
    )
    connection.execute("SET enable_progress_bar = false")
    if not files:
        connection.execute("SET enable_external_access = false")
    processes = [Views(connection, trace, f"_{number}") for number, trace in enumerate(traces)]
    for table in tables:
        connection.execute(f"CREATE VIEW {table} AS {' UNION ALL '.join(views.select(table) for views in processes)}")
    connection.execute("SET lock_configuration = true")
    return connection


class Rows:
    """The result of a statement. Its rows stream, so it runs again each time that they are asked for anew."""

    def __init__(self, traces: Sequence[Trace], statement: str) -> None:
        self._traces = traces
        statement = as_utf8(statement, "the statement")
        self._statement = statement = _OWN_TABLES if _SHOW_TABLES.fullmatch(statement) else statement
        with sql_errors():
            if not duckdb.extract_statements(statement):
                raise EagerdbgError("the statement is empty: write a SELECT")
            first = self._connect().execute(statement)
        self.columns = _distinct([name for name, *_ in first.description or ()])
        self._unread: duckdb.DuckDBPyConnection | None = first

    def _connect(self) -> duckdb.DuckDBPyConnection:
        return connect(self._traces, _tables_in(self._statement))

    def _result(self) -> duckdb.DuckDBPyConnection:
        unread, self._unread = self._unread, None
        return unread or self._connect().execute(self._statement)

    def __iter__(self) -> Iterator[Json]:
        """As `sql --json` prints them."""
        return (dict(zip(self.columns, values, strict=True)) for values in self.values())

    def values(self) -> Iterator[list[Any]]:
        with sql_errors(), closing(self._result()) as result:
            while rows := result.fetchmany(_FETCHED_ROWS):
                yield from ([each if type(each) in _PLAIN else _plain(each) for each in row] for row in rows)

    def to_numpy(self) -> dict[str, Column]:
        """An array for each column, masked where it has NULLs."""
        with sql_errors(), closing(self._result()) as result:
            return dict(result.fetchnumpy())

    def to_arrow(self) -> Any:
        """A `pyarrow.Table`."""
        try:
            import pyarrow  # type: ignore[import-untyped,import-not-found,unused-ignore]
        except ImportError:
            raise EagerdbgError("Arrow results need pyarrow: pip install pyarrow") from None
        with sql_errors(), closing(self._connect()) as connection:
            return pyarrow.table(connection.sql(self._statement))


def rows_where(trace: Trace, condition: str) -> Column:
    """A mask over `trace.ops`."""
    # One that was copied out of a statement may have kept its WHERE and its semicolon.
    condition = re.sub(r"(?i)^where\b", "", as_utf8(condition, "the condition").strip().rstrip(";"))
    if not condition:
        raise EagerdbgError("the condition is empty: write one such as step > 10")
    with sql_errors(), closing(connect([trace], _tables_in(f"executions {condition}"))) as connection:
        # On lines of their own, the brackets outlast a comment at the end.
        passing = connection.view("executions").filter(f"(\n{condition}\n)").select('"index"').fetchnumpy()
    keep = np.zeros(len(trace), bool)
    keep[trace.rows_of(np.asarray(passing["index"]))] = True
    return keep


@contextmanager
def sql_errors() -> Iterator[None]:
    try:
        yield
    except duckdb.InterruptException:
        raise KeyboardInterrupt from None
    except (duckdb.Error, UnicodeError) as error:
        message = " ".join(str(error).partition("\n\n")[0].partition("\nLINE ")[0].split())
        if re.search("Table with name .* does not exist", message):
            message = f"{message.partition('!')[0]}: the tables are {', '.join(TABLES)}"
        raise EagerdbgError(f"SQL: {message}") from None


def as_utf8(typed: str, what: str) -> str:
    """Bytes that the locale could not decode arrive as surrogates, and `$(cat FILE)` keeps a file's BOM."""
    try:
        return typed.encode(errors="surrogateescape").decode("utf-8-sig")
    except UnicodeError:
        raise EagerdbgError(f"{what} is not UTF-8, which DuckDB needs") from None


def _tables_in(statement: str) -> list[str]:
    """Setting a table up takes time, so only those that the statement may use are."""
    words = set(re.findall(r"\w+", statement.lower()))
    return [table for table in TABLES if table in words or words & {"tables", "information_schema"}]


def _distinct(names: list[str]) -> list[str]:
    """A join may give two columns one name, and a JSON object cannot."""
    distinct: list[str] = []
    for name in names:
        forms = (name, *(f"{name}_{number}" for number in range(1, len(names) + 1)))
        distinct.append(next(form for form in forms if form not in distinct and (form == name or form not in names)))
    return distinct


def _plain(value: Any) -> Any:
    """In the types that JSON has."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    if isinstance(value, decimal.Decimal):
        return float(value)
    return value.isoformat() if isinstance(value, (datetime.date, datetime.time)) else str(value)
