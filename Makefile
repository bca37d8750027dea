PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint stress bench

# A fresh store each time, so that the login is always printed.
demo: .venv/installed
	rm -rf .demo
	$(BIN)/sciencediscovery serve --demo --data-dir .demo $(if $(BIND),--bind $(BIND))

test: lint
	$(BIN)/pytest -q -n 2

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests that `make test` scales down, at full size.
stress: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --stress

# Also needs Debian's borgbackup, curl, git, ostree, restic and time.
bench: .venv/installed-dev .venv-peers/installed
	$(BIN)/python -m benchmarks $(ONLY)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/installed

.venv-peers/installed:
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet disk-objectstore mlflow
	touch $@
