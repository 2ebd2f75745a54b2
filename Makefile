# uv installs the Python of .python-version. Where uv itself is absent, any python3 installs it into .uv.
UV := $(or $(shell command -v uv),.uv/bin/uv)
BIN := .venv/bin
QUICKSTART ?= out/quickstart-$(shell date +%Y%m%d-%H%M%S)

.PHONY: install pins quickstart test lint docs tools k8s-check

install: .venv/installed

.uv/bin/uv:
	python3 -m venv .uv
	.uv/bin/pip install --quiet uv

.venv/installed: pyproject.toml constraints.txt .python-version | $(UV)
	$(UV) venv --quiet --clear .venv
	$(UV) pip install --quiet --python $(BIN)/python --constraint constraints.txt --editable ".[dev]"
	touch $@

# Upgrade every pin to the latest release that pyproject.toml allows.
pins: | $(UV)
	$(UV) pip compile --quiet --upgrade --extra dev --no-annotate --custom-compile-command "make pins" \
		--output-file constraints.txt pyproject.toml

quickstart: install
	$(BIN)/bidray quickstart --out $(QUICKSTART)

test: install
	$(BIN)/pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python docs/reference.py

# An S3 server for the tests, which skip without it, and the Kubernetes programs of k8s-check.
tools: .tools/bin/weed

.tools/bin/weed:
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools --channel conda-forge \
		seaweedfs=4.18 kubernetes-server=1.34.3 kubernetes-client=1.34.3 etcd=3.4.16 kustomize=5.8.1

k8s-check: install
	$(BIN)/pytest tests/k8s_check.py
