# Every target sets up what it needs, in .venv and .tools.

PYTHON ?= python3
CONDA ?= micromamba
DEVICE ?= cpu
TORCH ?= torch==2.13.0

BIN := .venv/bin
INSTALLED := .venv/installed
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal
WITH_DOCKER := PATH=$(CURDIR)/.tools/programs/bin:$$PATH TORCH=$(TORCH) .ci/docker/with-engine
BUILD := $(firstword $(subst :, ,$(DEVICE)))
BENCH := .tools/bench-$(BUILD)
PROTOS := $(shell find proto -name '*.proto')
# An old generator, as stubs from a new one refuse to load on an older protobuf.
PROTOC_VERSION := grpcio-tools==1.62.3

.PHONY: demo test test-all test-crashes test-torch-sparse soak lint release-fixtures stubs check-proto check-install check-compose bench bench-limited

demo: $(INSTALLED)
	$(BIN)/gnnserve demo $(ARGS)

test: $(INSTALLED)
	$(PYTEST) -m 'not slow' $(ARGS)

test-all: $(INSTALLED) .tools/tritonclient/installed
	$(PYTEST) $(ARGS)

test-crashes: $(INSTALLED)
	ROUNDS=100 $(BIN)/pytest --capture no tests/live/test_crashes.py

test-torch-sparse: .tools/torch-sparse/installed
	.tools/torch-sparse/bin/pytest tests/sparse_tensor $(ARGS)

soak: $(INSTALLED)
	mkdir -p .tools
	$(BIN)/python -m benchmarks.soaking $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

release-fixtures: $(INSTALLED) .tools/programs/installed
	PATH=$(CURDIR)/.tools/programs/bin:$$PATH $(BIN)/python -m tests.releases.record

stubs: .tools/stubs
	cp -R .tools/stubs/* .

check-proto: .tools/stubs .tools/programs/installed
	.tools/programs/bin/buf lint
	for release in tests/releases/*/proto.binpb; do \
		.tools/programs/bin/buf breaking --against $$release || exit 1; \
	done
	.tools/programs/bin/buf format --diff --exit-code
	for stub in $$(cd .tools/stubs && find . -type f); do \
		cmp .tools/stubs/$$stub $$stub || { echo "The stubs are stale: run make stubs"; exit 1; }; \
	done

check-install:
	PYTHON=$(PYTHON) TORCH=$(TORCH) .ci/check-install

check-compose: $(INSTALLED) .tools/programs/installed
	$(WITH_DOCKER) $(BIN)/pytest --timeout 1200 -o faulthandler_timeout=1300 tests/stack $(ARGS)

bench: $(BENCH)/installed
	$(BENCH)/bin/python -m benchmarks --device $(DEVICE) $(ARGS)

bench-limited: $(INSTALLED) .tools/programs/installed
	$(WITH_DOCKER) $(BIN)/python -m benchmarks.limited

$(INSTALLED): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "gnnserve needs Python 3.11 or later: set PYTHON=")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# The stubs, each at its path in the repository.
.tools/stubs: $(PROTOS) .tools/protoc/installed
	rm -rf $@ && mkdir -p $@/client/gnnserve_client $@/server/gnnserve/frontend
	.tools/protoc/bin/python -m grpc_tools.protoc -Iproto --python_out=$@ --pyi_out=$@ $(PROTOS)
	mv $@/gnnserve/v1 $@/client/gnnserve_client/wire
	mv $@/gnnserve/kserve/v2 $@/server/gnnserve/frontend/kserve
	rm -r $@/gnnserve

.tools/protoc/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(PROTOC_VERSION)
	touch $@

.tools/programs/installed: Makefile
	rm -rf $(@D)
	$(CONDA) create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge \
		buf docker-compose grpcurl kubernetes-helm
	touch $@

# tritonclient needs an older protobuf than the tests use, so it lies in a layer over .venv.
.tools/tritonclient/installed: $(INSTALLED)
	$(BIN)/python -m venv --clear $(@D)
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		>$$(echo $(@D)/lib/*/site-packages)/under.pth
	$(@D)/bin/pip install --quiet --no-warn-conflicts 'tritonclient[grpc,http]' 'protobuf<7' \
		grpcio-health-checking grpcio-reflection
	touch $@

# torch_sparse is built for one version of torch, so conda-forge supplies the two together.
.tools/torch-sparse/installed: pyproject.toml
	test -x $(@D)/bin/python || $(CONDA) create --yes --quiet --prefix $(CURDIR)/$(@D) \
		--channel conda-forge python=3.11 pytorch_sparse 'pytorch=*=cpu*' pip
	$(@D)/bin/pip install --quiet --editable '.[postgres]' hypothesis pytest pytest-timeout
	touch $@

# pyg-lib fixes the version of torch, and Triton those of protobuf, numpy and so pyarrow. Every
# server in a benchmark runs in this one environment.
$(BENCH)/installed: pyproject.toml
	test -x $(@D)/bin/python || $(CONDA) create --yes --quiet --prefix $(CURDIR)/$(@D) \
		--channel conda-forge python=3.11 pyg-lib 'pytorch=*=$(BUILD)*' pip
	$(@D)/bin/pip install --quiet --editable '.[postgres]' faiss-cpu nvidia-pytriton pandas \
		'numpy<2' 'protobuf<7' 'pyarrow<26'
	touch $@
