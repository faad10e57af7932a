PYTHON ?= python3
# protoc 25.1 writes code that loads on every protobuf from 4.25 on. It needs Python 3.12 or older.
PROTOC_PYTHON ?= $(PYTHON)
BIN := .venv/bin

BENCHMARKS := recording soak frameworks interfaces reading explaining diffing analyses memory browsing computing

.PHONY: demo test lint bench protos

demo: .venv/installed
	$(BIN)/eagerdbg demo

test: lint
	$(BIN)/pytest -n auto

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# A benchmark that misses a target exits 1. The others still run.
bench: .venv/dev
	@for name in $(BENCHMARKS); do printf '\n## %s\n\n' $$name; $(BIN)/python benchmarks/$$name.py || missed=1; done; exit $${missed:-0}

protos: build/protoc
	build/protoc/bin/python -m grpc_tools.protoc -Ieagerdbg/protos=protos --python_out=build --pyi_out=build protos/*.proto
	cp build/eagerdbg/protos/* protos/

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

build/protoc:
	$(PROTOC_PYTHON) -m venv $@
	$@/bin/pip install --quiet grpcio-tools==1.62.3 'setuptools<80'
