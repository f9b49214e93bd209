# Each Python target first sets up .venv, with the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
CSRC := $(wildcard csrc/*)
OLD_TRANSFORMERS := .venv/transformers-4
# The newest Python, and the newest on which the tests with torch are run.
NEWEST := build/python-3.15
NEWEST_FULL := build/python-3.14
CORES = $(shell getconf _NPROCESSORS_ONLN)
SANITIZED_CXX = $(CXX) -std=c++17 -O1 -g -Wall -Wextra -Werror -fopenmp -Icsrc \
    -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer
CPP_OBJECTS := $(patsubst %.cpp,build/sanitized/%.o,$(filter-out csrc/module.cpp,$(wildcard csrc/*.cpp)))
CPP_TESTS := $(patsubst %.cpp,build/sanitized/%,$(wildcard tests/cpp/test_*.cpp))

.PHONY: demo test test-heavy test-slow lint test-cpp test-transformers-4 test-newest-python bench
.PHONY: test-newest-torch build-cpp-tests newest-python

demo: .venv/.installed
	$(BIN)/dlmfast demo

# One thread for each worker, or they fight over the cores. Bytecode is kept, since many tests start a Python.
test: MARKS := not heavy and not slow
test-heavy: MARKS := heavy and not slow
test-slow: MARKS := slow
test test-heavy test-slow: .venv/.dev
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal -m "$(MARKS)"

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy dlmfast examples scripts
	$(BIN)/lint-imports --no-cache

# Uses every core, unless the caller has said how many jobs to run.
test-cpp:
	$(MAKE) --no-print-directory $(if $(filter -j%,$(MAKEFLAGS)),,-j$(CORES)) build-cpp-tests
	set -e; for program in $(CPP_TESTS); do $$program; done

build-cpp-tests: $(CPP_TESTS)

$(CPP_TESTS): %: %.o $(CPP_OBJECTS)
	$(SANITIZED_CXX) $^ -o $@

build/sanitized/%.o: %.cpp Makefile
	@mkdir -p $(@D)
	$(SANITIZED_CXX) -MMD -MP -c $< -o $@

-include $(wildcard build/sanitized/csrc/*.d build/sanitized/tests/cpp/*.d)

# The official LLaDA and Dream classes need transformers 4, so the oldest release that we support is tested too.
# Plugins are off, because the newer hub library registers one that the older lacks.
test-transformers-4: .venv/.dev
	test -d $(OLD_TRANSFORMERS) || $(BIN)/pip install -q --no-compile --no-deps --target $(OLD_TRANSFORMERS) \
	    transformers==4.46.2 tokenizers==0.20.3 huggingface-hub==0.36.2 peft==0.13.2 accelerate==1.1.1
	PYTHONPATH=$(OLD_TRANSFORMERS) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
	    $(BIN)/pytest -q -m "not heavy" tests/test_load.py tests/test_foreign_models.py tests/test_cli.py

# automata/ rests on the private parser of `re`, which any release of Python may change.
test-newest-python: newest-python
	$(NEWEST)/bin/python -m pytest -q --noconftest tests/test_regex.py

# Not in CI, since it downloads torch's CUDA build: several GB.
test-newest-torch: $(NEWEST_FULL)/.installed
	OMP_NUM_THREADS=1 $(NEWEST_FULL)/bin/pytest -q -m "not kernels" \
	    tests/test_constraint*.py tests/test_vocabulary.py tests/test_decode.py tests/test_options.py

newest-python: $(NEWEST)/.ready

# constraints.txt does not apply, since a CUDA build of torch pins a Triton of its own.
$(NEWEST)/.ready: PACKAGES := numpy pytest pyyaml regex
$(NEWEST_FULL)/.ready: PACKAGES = torch==2.14.1 $(shell grep ^transformers constraints.txt) hypothesis jsonschema pydantic pytest scipy
build/python-%/.ready: constraints.txt
	test -x $(@D)/bin/pip || micromamba create -q -y -p $(abspath $(@D)) -c conda-forge python=$* pip
	$(@D)/bin/pip install -q --no-compile $(PACKAGES)
	touch $@

# After .venv, since both installs write dlmfast.egg-info.
$(NEWEST_FULL)/.installed: $(NEWEST_FULL)/.ready pyproject.toml setup.py $(CSRC) | .venv/.dev
	$(@D)/bin/pip install -q --no-compile -e ".[constraints]"
	touch $@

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
