# Each target installs what it needs into a virtual environment of its own making.
PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 2

RUN := $(VENV)/bin/python
PYTEST := $(RUN) -m pytest --numprocesses $(WORKERS) --dist worksteal --compile-quickly

.PHONY: demo test test-core test-long bench gpu docs lint
.PRECIOUS: $(VENV)/installed-%

demo: $(VENV)/installed-examples
	$(RUN) examples/recidivism.py

test: $(VENV)/installed-test
	$(PYTEST) -m "not slow and not artifacts"

test-core: $(VENV)/installed-test
	$(PYTEST) tests/core

test-long: $(VENV)/installed-test
	$(PYTEST) -m "slow or artifacts"

bench: $(VENV)/installed-bench
	$(RUN) -m benchmarks

# A JAX that sees the card is the user's to install, so this uses $(PYTHON) if scanflow imports there.
gpu:
	if $(PYTHON) -c "import scanflow" 2>/dev/null; then python=$(PYTHON); \
	else $(MAKE) $(VENV)/installed-plot && python=$(RUN); fi && \
	$$python -m benchmarks.gpu build/gpu.md

docs: $(VENV)/installed-notebooks
	PATH="$(abspath $(VENV))/bin:$$PATH" $(RUN) docs/build.py

lint: $(VENV)/installed-lint
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

# The stem names an extra of setup.cfg.
$(VENV)/installed-%: setup.cfg pyproject.toml | $(VENV)/bin/pip
	$(RUN) -m pip install --quiet --editable ".[$*]"
	touch $@
