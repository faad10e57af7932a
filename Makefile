PYTHON ?= python3
# protoc 25.1 writes code that loads on every protobuf from 4.25 on. It needs Python 3.12 or older.
PROTOC_PYTHON ?= $(PYTHON)
BIN := .venv/bin

.PHONY: demo test test-wheel lint bench protos

demo: .venv/installed
	$(BIN)/eagerdbg demo

test: lint
	$(BIN)/pytest -n auto

# The wheel, at both ends of the supported range.
test-wheel: export PATH := $(CURDIR)/build/uv/bin:$(PATH)
test-wheel: build/uv/bin/uv
	rm -rf build/dist
	$< build --quiet --python build/uv/bin/python --out-dir build/dist
	.ci/wheel build/dist/*.whl 3.10 lowest-direct
	.ci/wheel build/dist/*.whl 3.13 highest

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# For example: make bench ARGS='--quick reading'
bench: .venv/dev
	@$(BIN)/python benchmarks/run.py $(ARGS)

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

build/uv/bin/uv:
	$(PYTHON) -m venv build/uv
	build/uv/bin/pip install --quiet uv

build/protoc:
	$(PROTOC_PYTHON) -m venv $@
	$@/bin/pip install --quiet grpcio-tools==1.62.3 'setuptools<80'
