PYTHON ?= python3
# protoc 25.1 writes code that loads on every protobuf from 4.25 on. It needs Python 3.12 or older.
PROTOC_PYTHON ?= $(PYTHON)
BIN := .venv/bin

.PHONY: demo test lint protos

demo: .venv/installed
	$(BIN)/eagerdbg demo

test: lint
	$(BIN)/pytest -n auto

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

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
