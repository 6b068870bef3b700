PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH := 2.13.0

.PHONY: setup test lint demo

setup: $(VENV)/.installed

# An editable install copies the two start-up files, so a change to them needs a new one.
$(VENV)/.installed: pyproject.toml ragen_tasks/harness/startup.py ragen_tasks/harness/startup.pth
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	if nvidia-smi -L >/dev/null 2>&1; then \
	    $(BIN)/pip install -e '.[dev,vllm]'; \
	elif [ "$$(uname)" = Linux ]; then \
	    { $(BIN)/pip install torch==$(TORCH)+cpu || \
	      $(BIN)/pip install torch==$(TORCH)+cpu --extra-index-url https://download.pytorch.org/whl/cpu; } && \
	    $(BIN)/pip install -e '.[dev]'; \
	else \
	    $(BIN)/pip install -e '.[dev]'; \
	fi
	touch $@

test: setup
	$(BIN)/pytest $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: setup
	PATH="$(abspath $(BIN)):$$PATH" examples/demo.sh
