# Every target sets up what it needs, in .venv and .tools.

PYTHON ?= python3
CONDA ?= micromamba
TORCH ?= torch==2.13.0

BIN := .venv/bin
INSTALLED := .venv/installed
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

bench: .tools/bench/installed
	.tools/bench/bin/python -m benchmarks $(ARGS)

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

# pyg-lib, which the peer needs, fixes the version of torch. Both sides run in this environment.
.tools/bench/installed: pyproject.toml
	test -x $(@D)/bin/python || $(CONDA) create --yes --quiet --prefix $(CURDIR)/$(@D) \
		--channel conda-forge python=3.11 pyg-lib 'pytorch=*=cpu*' pip
	$(@D)/bin/pip install --quiet --editable .
	touch $@
