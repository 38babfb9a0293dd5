PYTHON ?= python3
BIN := .venv/bin

.PHONY: gate test lint browser

gate: .venv/installed
	$(BIN)/pytest -m equivalence

test: .venv/installed browser
	$(BIN)/pytest

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[granite,cluster,dev]'
	touch $@

# The report is tested in a real browser: the system's, else Debian's, else Playwright's own.
browser: .venv/installed
	command -v chromium || command -v chromium-browser || command -v google-chrome \
	  || (apt-get update -qq && apt-get install -y -qq chromium) >/dev/null 2>&1 \
	  || $(BIN)/playwright install chromium
