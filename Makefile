PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

# The tests start hundreds of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-faults test-sanitized test-slow lint docs bench gpu

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt $(wildcard src/polymoe/kernels/cpu/csrc/*)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/polymoe demo

test: install
	$(BIN)/pytest -q -n 2

# The slow tests of whole runs: kills, ranks, stored formats, exports, searches and the simulated device.
# The searches take longest, and go first so that neither worker is left waiting at the end.
test-faults: install
	$(BIN)/pytest -q -n 2 -m slow $(addprefix tests/,tune run cli store ranks parallel evaluation balance stages monitor evidence report models integrations device)

# The CPU kernel under AddressSanitizer, which needs gcc. Python itself leaks, by design.
test-sanitized: install
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
		$(BIN)/pytest -q -n 2 tests/kernels/test_cpu.py tests/kernels/test_packed.py -k avx

test-slow: test-sanitized
	$(BIN)/pytest -q -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python docs/write_config.py

bench: install
	$(BIN)/python benchmarks/layer.py
	$(BIN)/python benchmarks/whole_model.py
	$(BIN)/python benchmarks/quantize.py
	$(BIN)/python benchmarks/generation.py
	$(BIN)/python benchmarks/packing.py
	$(BIN)/python benchmarks/monitor.py
	$(BIN)/python benchmarks/balance.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/chats.py
	$(BIN)/python -m benchmarks.report
	$(BIN)/python benchmarks/search.py
	$(BIN)/python benchmarks/moe_layer.py --peer-shapes ''
	$(BIN)/python benchmarks/overlap.py

# Installs nothing, since a GPU machine may have no network.
gpu:
	$(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON)) benchmarks/gpu.py $(ARGS)
