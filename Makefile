PYTHON ?= python3
OUT ?= build/gpu
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
# Generated code refuses runtimes older than its generator, so the generator stays old.
PROTOC_VERSION := 1.71.2
PROTOC := .venv-protoc/bin/python -m grpc_tools.protoc -Iproto proto/veilmul_common/*.proto
# Programs that the slow tests of docker/ and of reflection use, and skip without.
TOOLS := $(CURDIR)/.venv-tools
export PATH := $(PATH):$(TOOLS)/bin:$(TOOLS)/npm/node_modules/.bin:/usr/sbin

.PHONY: demo demo-attention test test-slow gpu lint constraints proto proto-check tools

demo: .venv/demo-installed
	$(BIN)/python examples/currency_risk.py

demo-attention: .venv/train-installed
	$(BIN)/python examples/attention/private_digits.py

test: .venv/dev-installed
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-slow: .venv/dev-installed
	$(BIN)/pytest -m slow

# Installs nothing: PYTHON names an environment that has the libraries. STEPS picks some steps.
gpu:
	$(PYTHON) scripts/gpu.py --out "$(OUT)" $(STEPS)

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

tools: $(TOOLS)/installed

$(TOOLS)/installed:
	rm -rf $(TOOLS)
	micromamba create --yes --quiet --prefix $(TOOLS) --channel conda-forge \
		docker-compose=5 grpcurl=1 kubernetes-helm=4
	npm install --silent --prefix $(TOOLS)/npm dockerfile-utils@0.16.3
	touch $@

proto: .venv-protoc/installed
	$(PROTOC) --python_out=common --pyi_out=common

proto-check: .venv-protoc/installed
	rm -rf build/proto && mkdir -p build/proto
	$(PROTOC) --python_out=build/proto --pyi_out=build/proto
	for file in build/proto/veilmul_common/*; do cmp $$file common/veilmul_common/$${file##*/} || exit 1; done

.venv/%-installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP) --editable ".[$*]"
	touch $@

.venv-protoc/installed:
	$(PYTHON) -m venv .venv-protoc
	.venv-protoc/bin/pip install --quiet grpcio-tools==$(PROTOC_VERSION)
	touch $@
