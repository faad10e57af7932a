"""Executions as rows of JSON or CSV. In bulk, what a site repeats is encoded once."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator
from functools import cache

import numpy as np

from eagerdbg.text import printable, to_json
from eagerdbg.trace.columns import Column, spans, take_rows
from eagerdbg.trace.model import Execution, Json
from eagerdbg.trace.query import Matches
from eagerdbg.trace.trace import Trace

_CHUNK_ROWS = 4096
_SITE_COLUMNS = ["op_type", "file", "line", "phase", "module", "function", "code", "graph_id", "rank", "process"]
_ROW_COLUMNS = ["input_tensor_ids", "output_tensor_ids", "output_tensor_device_ids", "forward_index", "nonfinite"]
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")

# The index, the step, the site's text, the ids of the inputs, outputs and devices, the forward index, the flags.
_Row = tuple[int, int, str, str, str, str, int, int]


def execution_json(trace: Trace, execution: Execution) -> Json:
    """A row of `query --json`."""
    outputs = [trace.tensor(number) for number in execution.outputs]
    return {
        **execution.as_json(),
        "graph_id": execution.site.graph_id,
        **trace.labels,
        "input_tensor_ids": list(execution.inputs),
        "output_tensor_ids": list(execution.outputs),
        "output_tensor_device_ids": [tensor.spec.device_id for tensor in outputs],
        "forward_index": execution.forward,
        "nonfinite": bool(execution.flags),
    }


def json_lines(matches: Iterable[Matches]) -> Iterator[str]:
    """Each line is `execution_json` of its row. They come in pieces of many lines."""
    for chunk in _chunks(matches, lambda site: to_json(site)[1:-1], ", "):
        yield "".join(
            f'{{"index": {index}, "step": {step}, {site}, "input_tensor_ids": [{inputs}], '
            f'"output_tensor_ids": [{outputs}], "output_tensor_device_ids": [{devices}], '
            f'"forward_index": {"null" if forward < 0 else forward}, "nonfinite": {"true" if flags else "false"}}}\n'
            for index, step, site, inputs, outputs, devices, forward, flags in chunk
        )


def csv_lines(matches: Iterable[Matches]) -> Iterator[str]:
    yield csv_line(["index", "step", *_SITE_COLUMNS, *_ROW_COLUMNS])
    for chunk in _chunks(matches, lambda site: csv_line(map(site.get, _SITE_COLUMNS))[:-1], " "):
        yield "".join(
            f"{index},{step},{site},{inputs},{outputs},{devices},{'' if forward < 0 else forward},"
            f"{'true' if flags else 'false'}\n"
            for index, step, site, inputs, outputs, devices, forward, flags in chunk
        )


def csv_line(values: Iterable[object]) -> str:
    line = io.StringIO()
    csv.writer(line, lineterminator="\n").writerow(map(_csv_cell, values))
    return line.getvalue()


def _csv_cell(value: object) -> str:
    if not isinstance(value, str):
        return "" if value is None else to_json(value).strip('"')
    text = printable(value)
    # A spreadsheet would run such a text as a formula. The apostrophe is its own mark for plain text.
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def _chunks(matches: Iterable[Matches], encode: Callable[[Json], str], separator: str) -> Iterator[Iterator[_Row]]:
    for trace, rows in matches:
        site_text = _site_encoder(trace, encode)
        for first in range(0, len(rows), _CHUNK_ROWS):
            ops = take_rows(trace.ops, rows[first : first + _CHUNK_ROWS])
            inputs, outputs = trace.operands_of(ops), spans(ops["first_output"], ops["outputs"])
            yield zip(
                ops["index"].tolist(),
                ops["step"].tolist(),
                map(site_text, ops["site"].tolist()),
                _grouped(inputs.view(np.uint64), ops["inputs"], separator),
                _grouped(outputs, ops["outputs"], separator),
                _grouped(_device_ids(trace, outputs), ops["outputs"], separator),
                ops["forward"].tolist(),
                ops["flags"].tolist(),
                strict=True,
            )


def _site_encoder(trace: Trace, encode: Callable[[Json], str]) -> Callable[[int], str]:
    @cache
    def site_text(number: int) -> str:
        site = trace.catalog.site(number)
        return encode({**site.as_json(), "graph_id": site.graph_id, **trace.labels})

    return site_text


def _grouped(numbers: Column, counts: Column, separator: str) -> list[str]:
    texts, ends = list(map(str, numbers.tolist())), np.cumsum(counts).tolist()
    return [separator.join(texts[start:end]) for start, end in zip([0, *ends], ends, strict=False)]


def _device_ids(trace: Trace, tensors: Column) -> Column:
    specs, places = np.unique(trace.tensors["spec"][trace.tensor_rows(tensors)], return_inverse=True)
    return np.array([trace.catalog.spec(number).device_id for number in specs.tolist()], np.int64)[places]
