# Each target first sets up .venv, with the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
CSRC := $(wildcard csrc/*)
OLD_TRANSFORMERS := .venv/transformers-4
SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer

.PHONY: test lint test-cpp test-transformers-4 bench

test: .venv/.installed
	$(BIN)/pytest

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy dlmfast scripts

test-cpp:
	mkdir -p build
	$(CXX) -std=c++17 -O1 -g -Wall -Wextra -Werror -fopenmp $(SANITIZE) -Icsrc tests/cpp/test_kernels.cpp \
	    $(filter-out csrc/module.cpp,$(filter %.cpp,$(CSRC))) -o build/test_kernels
	build/test_kernels

# The official LLaDA and Dream classes need transformers 4, so the oldest release that we support is tested too.
test-transformers-4: .venv/.installed
	test -d $(OLD_TRANSFORMERS) || $(BIN)/pip install -q --no-deps --target $(OLD_TRANSFORMERS) \
	    transformers==4.46.2 tokenizers==0.20.3 huggingface-hub==0.36.2 peft==0.13.2 accelerate==1.1.1
	PYTHONPATH=$(OLD_TRANSFORMERS) $(BIN)/pytest tests/test_load.py tests/test_foreign_models.py tests/test_cli.py

bench: .venv/.installed
	$(BIN)/pytest benchmarks

.venv/.installed: pyproject.toml setup.py constraints.txt $(CSRC)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@
