PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test lint schema screenshot

demo: $(READY)
	$(BIN)/wsiprof demo

test: $(READY)
	$(BIN)/pytest -n 2 -m 'not alone'
	$(BIN)/pytest -m alone

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

schema: $(READY)
	$(BIN)/python -m wsiprof.schema > docs/session.schema.json

screenshot: $(READY)
	$(BIN)/python docs/screenshot.py docs/demo.png

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
