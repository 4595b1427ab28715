PYTHON ?= python3
SECONDS ?= 60
SEED ?= 0
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test lint lowest fuzz schema screenshot

demo: $(READY)
	$(BIN)/wsiprof demo

# The tests start thousands of processes, which may be told not to keep their bytecode.
test: $(READY)
	$(BIN)/python -m compileall -q wsiprof engine tui themes
	$(BIN)/pytest -n 2 --dist worksteal -m 'not alone'
	$(BIN)/pytest -m alone

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A smoke test with every library but torch at the lowest version that pyproject.toml allows.
lowest: $(READY)
	$(BIN)/python .ci/lowest.py .venv/lowest

fuzz: $(READY)
	$(BIN)/python fuzz/sessions.py --seconds $(SECONDS) --seed $(SEED)
	$(BIN)/python fuzz/inputs.py --seconds $(SECONDS) --seed $(SEED)
	$(BIN)/python fuzz/kernels.py --seconds $(SECONDS) --seed $(SEED)

schema: $(READY)
	$(BIN)/python -m wsiprof.sessions.schema > docs/session.schema.json

screenshot: $(READY)
	$(BIN)/python docs/screenshot.py docs/demo.png

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install $(if $(filter demo,$(MAKECMDGOALS)),,--quiet) --editable '.[dev]'
	touch $@
