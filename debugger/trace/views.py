"""Shows one process's columns to DuckDB as the tables that docs/sql.md describes."""

import json
from collections.abc import Callable, Iterable
from typing import Any

import duckdb
import numpy as np

from eagerdbg.log import layout
from eagerdbg.log.dtypes import LARGEST_FINITE
from eagerdbg.log.layout import Role
from eagerdbg.trace.columns import Table
from eagerdbg.trace.trace import Trace


class Views:
    """Each method gives the SELECT of one table. The NumPy columns are read in place."""

    def __init__(self, connection: duckdb.DuckDBPyConnection, trace: Trace, prefix: str) -> None:
        self._connection = connection
        self._trace = trace
        self._prefix = prefix
        self._loaded: set[str] = set()

    def select(self, table: str) -> str:
        process = self._rows(
            "process",
            {"rank": "INTEGER", "process": "VARCHAR"},
            lambda: [(self._trace.rank, self._trace.process or "main")],
        )
        return f"SELECT * FROM ({TABLES[table](self)}) CROSS JOIN {process}"

    def executions(self) -> str:
        return f"""
            SELECT o.index, o.step::BIGINT AS step, coalesce(s.op_type, '<unknown>') AS op_type, s.op, s.file, s.line,
                s.phase, s.module, s.function, s.code, s.graph_id, s.thread, s.derivative,
                CASE WHEN o.forward >= 0 THEN o.forward END AS forward_index, o.flags != 0 AS nonfinite,
                o.inputs::INTEGER AS num_inputs, o.outputs::INTEGER AS num_outputs, o.time
            FROM {self._columns("ops")} o LEFT JOIN {self._sites()} s ON s.id = o.site"""

    def tensors(self) -> str:
        def count(name: str, kind: int) -> str:
            return f"CASE WHEN t.flags & {kind | layout.CHECKED} = {layout.CHECKED} THEN 0 ELSE nullif(c.{name}, 0) END"

        return f"""
            SELECT t.id, nullif(t.producer, -1) AS producer, n.name, s.dtype, s.shape, s.size, s.device,
                CASE WHEN t.flags & {layout.CHECKED | layout.NONFINITE} != 0 THEN t.flags & {layout.NONFINITE} != 0 END
                    AS nonfinite,
                {count("nan", layout.NAN)}::BIGINT AS nan, {count("pos_inf", layout.POS_INF)}::BIGINT AS pos_inf,
                {count("neg_inf", layout.NEG_INF)}::BIGINT AS neg_inf,
                abs(t.norm) AS norm, abs(t.norm) / sqrt(nullif(s.size, 0)) AS rms,
                CASE WHEN s.size = 1 THEN CASE WHEN t.flags & {layout.NAN} != 0 THEN 'NaN' ELSE t.norm END END AS value,
                p.min, p.max, p.mean, p.zero, p.negative, s.dtype_max, t.storage,
                t.flags & {layout.VIEW} != 0 AS is_view, t.flags & {layout.WRITTEN} != 0 AS in_place
            FROM {self._columns("tensors")} t
            LEFT JOIN {self._specs()} s ON s.id = t.spec
            LEFT JOIN {self._columns("counts")} c ON c.id = t.id
            LEFT JOIN {self._columns("profiles")} p ON p.id = t.id
            LEFT JOIN ({self._storage_names()}) n ON n.storage = t.storage"""

    def inputs(self) -> str:
        ops, ids = self._trace.ops, self._trace.tables["inputs"]["id"]
        positions = np.arange(len(ids)) - np.repeat(ops["first_input"], ops["inputs"])
        columns = {"index": np.repeat(ops["index"], ops["inputs"]), "position": positions, "tensor": ids}
        return f"SELECT * FROM {self._columns('inputs', columns)}"

    def marks(self) -> str:
        roles = " ".join(f"WHEN {role.value} THEN '{role.name.lower()}'" for role in Role)
        return f"""
            SELECT m.id AS tensor, CASE m.role {roles} END AS role, n.text AS name, m.step::BIGINT AS step, m.index
            FROM {self._columns("marks")} m LEFT JOIN {self._names()} n ON n.id = m.name"""

    def steps(self) -> str:
        def observed(name: str, flag: int) -> str:  # DuckDB reads a NaN in a NumPy column as NULL.
            return f"CASE WHEN flags & {flag} != 0 THEN coalesce({name}, 'NaN') END AS {name}"

        return f"""
            SELECT step::BIGINT AS step, time, {observed("loss", layout.HAS_LOSS)},
                {observed("gradient_norm", layout.HAS_GRADIENTS)}, {observed("parameter_norm", layout.HAS_GRADIENTS)},
                {observed("loss_scale", layout.HAS_SCALE)}, flags & {layout.SKIPPED} != 0 AS skipped
            FROM {self._columns("steps")}"""

    def _sites(self) -> str:
        texts = ["op_type", "op", "file", "phase", "module", "function", "code", "graph_id", "thread", "derivative"]

        def rows() -> Iterable[list[Any]]:
            for number in self._trace.catalog.site_messages:
                site = self._trace.catalog.site(number)
                facts = site.as_json() | {"op": site.name, "graph_id": site.graph_id, "thread": site.thread}
                yield [number, facts["line"], *(facts[name] or None for name in texts)]

        return self._rows("sites", {"id": "UINTEGER", "line": "INTEGER"} | dict.fromkeys(texts, "VARCHAR"), rows)

    def _specs(self) -> str:
        def rows() -> Iterable[list[Any]]:
            for number, spec in self._trace.catalog.specs.items():
                shape, size = (spec.shape, spec.size) if spec.shape_known else (None, spec.size or None)
                yield [number, spec.dtype, shape, size, spec.device or None, LARGEST_FINITE.get(spec.dtype)]

        types = {"id": "UINTEGER", "dtype": "VARCHAR", "shape": ["BIGINT"], "size": "BIGINT", "device": "VARCHAR"}
        return self._rows("specs", types | {"dtype_max": "DOUBLE"}, rows)

    def _names(self) -> str:
        def rows() -> Iterable[list[Any]]:
            for number in np.unique(self._trace.tables["marks"]["name"]).tolist():
                yield [number, self._trace.catalog.text(number) or None]

        return self._rows("names", {"id": "UINTEGER", "text": "VARCHAR"}, rows)

    def _storage_names(self) -> str:
        (storages, rows), marks = self._trace.named_storages, self._trace.tables["marks"]
        columns = {"storage": storages.view(np.uint64), "name": marks["name"][rows], "role": marks["role"][rows]}
        return f"""
            SELECT storage, text || CASE role WHEN {Role.GRADIENT.value} THEN '.grad' ELSE '' END AS name
            FROM {self._columns("named", columns)} named JOIN {self._names()} names ON names.id = named.name"""

    def _columns(self, table: str, columns: Table | None = None) -> str:
        name = f"{self._prefix}_{table}"
        if name not in self._loaded:
            self._connection.register(name, columns or self._trace.tables[table])
            self._loaded.add(name)
        return name

    def _rows(self, table: str, types: dict[str, Any], rows: Callable[[], Iterable[Iterable[Any]]]) -> str:
        """Text from the trace reaches DuckDB as a parameter, never as part of a statement."""
        name = f"{self._prefix}_{table}"
        if name not in self._loaded:
            objects = json.dumps([dict(zip(types, row, strict=True)) for row in rows()])
            unnested = f"SELECT unnest(from_json(?, '{json.dumps([types])}')) AS each_row"
            self._connection.execute(f"CREATE TEMP TABLE {name} AS SELECT each_row.* FROM ({unnested})", [objects])
            self._loaded.add(name)
        return name


TABLES: dict[str, Callable[[Views], str]] = {
    "executions": Views.executions,
    "tensors": Views.tensors,
    "inputs": Views.inputs,
    "marks": Views.marks,
    "steps": Views.steps,
}
