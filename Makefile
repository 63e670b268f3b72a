PYTHON ?= python3
OUT ?= build/gpu
BIN := .venv/bin
# As variables, the pins also reach the environment in which pip builds a package.
PIP := PIP_CONSTRAINT=constraints.txt PIP_BUILD_CONSTRAINT=constraints.txt $(BIN)/pip install --quiet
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

# Pins the newest releases that work together. Torch stays where it is, and so does its Triton.
constraints:
	rm -rf build/pins && $(PYTHON) -m venv build/pins
	build/pins/bin/pip install --quiet $$(grep -E '^(torch|triton)==' constraints.txt) \
		--editable ".[dev]" hatchling editables
	{ grep '^#' constraints.txt; build/pins/bin/pip freeze --all --exclude-editable --exclude pip \
		| sed 's/+cpu$$//'; } > build/pins/constraints.txt
	mv build/pins/constraints.txt constraints.txt

tools: $(TOOLS)/installed

$(TOOLS)/installed:
	rm -rf $(TOOLS)
	micromamba create --yes --quiet --prefix $(TOOLS) --channel conda-forge \
		docker-compose=5.5.1 grpcurl=1.9.3 kubernetes-helm=4.2.0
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

.venv-protoc/installed: proto/requirements.txt
	$(PYTHON) -m venv .venv-protoc
	.venv-protoc/bin/pip install --quiet --requirement $<
	touch $@
