# Each Python target first sets up .venv, with the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
CSRC := $(wildcard csrc/*)
OLD_TRANSFORMERS := .venv/transformers-4
SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer

.PHONY: demo test test-slow lint test-cpp test-transformers-4 bench

demo: .venv/.installed
	$(BIN)/dlmfast demo

# One thread for each worker, or they fight over the cores.
test: MARKS := not slow
test-slow: MARKS := slow
test test-slow: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal -m "$(MARKS)"

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy dlmfast scripts
	$(BIN)/lint-imports --no-cache

test-cpp: TEST_CXX = $(CXX) -std=c++17 -O1 -g -Wall -Wextra -Werror -fopenmp $(SANITIZE) -Icsrc
test-cpp:
	mkdir -p build
	$(TEST_CXX) tests/cpp/test_kernels.cpp \
	    $(filter-out csrc/module.cpp csrc/attention.cpp,$(filter %.cpp,$(CSRC))) -o build/test_kernels
	build/test_kernels
	$(TEST_CXX) tests/cpp/test_attention.cpp csrc/attention.cpp csrc/simd.cpp -o build/test_attention
	build/test_attention

# The official LLaDA and Dream classes need transformers 4, so the oldest release that we support is tested too.
# Plugins are off, because the newer hub library registers one that the older lacks.
test-transformers-4: .venv/.dev
	test -d $(OLD_TRANSFORMERS) || $(BIN)/pip install -q --no-compile --no-deps --target $(OLD_TRANSFORMERS) \
	    transformers==4.46.2 tokenizers==0.20.3 huggingface-hub==0.36.2 peft==0.13.2 accelerate==1.1.1
	PYTHONPATH=$(OLD_TRANSFORMERS) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
	    $(BIN)/pytest -q tests/test_load.py tests/test_foreign_models.py tests/test_cli.py

bench: .venv/.dev
	rm -f build/cpu.json
	$(BIN)/pytest benchmarks --device=cpu --results=build/cpu.json --benchmark-quiet
	mv build/cpu.json benchmarks/results/cpu.json
	$(BIN)/python benchmarks/dashboard.py

# Compiling every installed module takes pip minutes. Python compiles those that it imports, unless it may not keep them.
.venv/.installed: INSTALL := .
.venv/.dev: INSTALL := .[dev]
.venv/.installed .venv/.dev: pyproject.toml setup.py constraints.txt $(CSRC)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q $(if $(PYTHONDONTWRITEBYTECODE),,--no-compile) -c constraints.txt -e "$(INSTALL)"
	touch $@ .venv/.installed
