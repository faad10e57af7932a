"""Describes once what many executions share: their site, and their arguments."""

import itertools
import json
from functools import lru_cache
from typing import Any

from eagerdbg.blame import Operation, constant_kinds
from eagerdbg.families import FINITENESS_TESTS
from eagerdbg.log.entries import Site, Text
from eagerdbg.recorder.events import Call
from eagerdbg.vocabulary import common_name

_encode_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Definitions:
    def __init__(self) -> None:
        self.ids = itertools.count(1)  # For sites, specs and texts.
        self.text = lru_cache(maxsize=1 << 10)(self._new_text)
        self.site = lru_cache(maxsize=1 << 17)(self._new_site)

    def call(self, site: Site, arguments: dict[str, Any]) -> Call:
        return self.call_with(site, *self.arguments(arguments))

    def arguments(self, arguments: dict[str, Any]) -> tuple[Text, int]:
        """Their text, and the flags of the non-finite numbers in them.

        They are plain data by parameter name, with `{"operand": n}` standing for the op's n-th input.
        """
        text = _encode_json(arguments)
        return self.text(text), constant_kinds(arguments) if "NaN" in text or "Infinity" in text else 0

    def call_with(self, site: Site, arguments: Text, constants: int) -> Call:
        operation = _operation(site.op_type, site.phase, constants)
        return Call(site, arguments, operation, operation.name in FINITENESS_TESTS)

    def _new_text(self, text: str) -> Text:
        return Text(next(self.ids), text)

    def _new_site(self, *fields: Any) -> Site:
        """It takes the fields of a `Site` that follow the id."""
        return Site(next(self.ids), *fields)


@lru_cache(maxsize=1 << 12)
def _operation(op_type: str, phase: str, constants: int) -> Operation:
    return Operation(common_name(op_type), phase == "backward", constants)
