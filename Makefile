# Every target sets up what it needs, in .venv and .tools.

PYTHON ?= python3
CONDA ?= micromamba
DEVICE ?= cpu
TORCH ?= torch==2.13.0

BIN := .venv/bin
INSTALLED := .venv/installed
BUILD := $(firstword $(subst :, ,$(DEVICE)))
BENCH := .tools/bench-$(BUILD)
WIRE := client/gnnserve_client/wire
# An old generator, as stubs from a new one refuse to load on an older protobuf.
PROTOC_VERSION := grpcio-tools==1.62.3

.PHONY: demo test lint stubs check-proto check-install bench

demo: $(INSTALLED)
	$(BIN)/gnnserve demo $(ARGS)

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

stubs: .tools/stubs
	cp .tools/stubs/gnnserve/v1/* $(WIRE)

check-proto: .tools/stubs .tools/programs/installed
	.tools/programs/bin/buf lint
	.tools/programs/bin/buf format --diff --exit-code
	for stub in .tools/stubs/gnnserve/v1/*; do \
		cmp $$stub $(WIRE)/$${stub##*/} || { echo "The stubs are stale: run make stubs"; exit 1; }; \
	done

check-install:
	PYTHON=$(PYTHON) TORCH=$(TORCH) .ci/check-install

bench: $(BENCH)/installed
	$(BENCH)/bin/python -m benchmarks --device $(DEVICE) $(ARGS)

$(INSTALLED): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "gnnserve needs Python 3.11 or later: set PYTHON=")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

.tools/stubs: $(wildcard proto/gnnserve/v1/*.proto) .tools/protoc/installed
	rm -rf $@ && mkdir $@
	.tools/protoc/bin/python -m grpc_tools.protoc -Iproto --python_out=$@ --pyi_out=$@ proto/gnnserve/v1/*.proto

.tools/protoc/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(PROTOC_VERSION)
	touch $@

.tools/programs/installed:
	rm -rf $(@D)
	$(CONDA) create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge buf grpcurl
	touch $@

# pyg-lib fixes the version of torch, and Triton those of numpy and protobuf. Every server in a
# benchmark runs in this one environment.
$(BENCH)/installed: pyproject.toml
	test -x $(@D)/bin/python || $(CONDA) create --yes --quiet --prefix $(CURDIR)/$(@D) \
		--channel conda-forge python=3.11 pyg-lib 'pytorch=*=$(BUILD)*' pip
	$(@D)/bin/pip install --quiet --editable . nvidia-pytriton 'numpy<2' 'protobuf<7'
	touch $@
