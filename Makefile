PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-oldest lint stress bench

# A fresh store each time, so that the login is always printed.
demo: .venv/installed
	rm -rf .demo
	$(BIN)/sciencediscovery serve --demo --data-dir .demo $(if $(BIND),--bind $(BIND))

test: lint
	$(BIN)/pytest -q -n 2

# With the lowest version of each dependency that pyproject.toml allows.
test-oldest: .venv-oldest/installed
	.venv-oldest/bin/pytest -q -n 2 $(ONLY)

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

.venv-oldest/installed: pyproject.toml
	$(PYTHON) -m venv --clear .venv-oldest
	.venv-oldest/bin/python -P tests/support/lower_bounds.py > .venv-oldest/constraints.txt
	.venv-oldest/bin/pip install --quiet --constraint .venv-oldest/constraints.txt --editable '.[dev]'
	touch $@

.venv-peers/installed:
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet disk-objectstore mlflow
	touch $@
