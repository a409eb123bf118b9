# `make demo` and `make test` set up all they need in .venv.
PYTHON ?= python3
TORCH ?= torch>=2.11
VENV := .venv
BIN := $(VENV)/bin
BUILD := build/dev

export PATH := $(abspath $(BIN)):$(PATH)

FOLDERS := src hooks checks python tests
CXX_FILES := $(shell find $(FOLDERS) -name '*.cpp' -o -name '*.h' -o -name '*.cu')
INPUTS := $(CXX_FILES) CMakeLists.txt pyproject.toml $(wildcard cmake/* */CMakeLists.txt) \
	$(shell find python/gradaudit -type f -not -name '*.pyc')

.PHONY: install demo test lint format sanitize clean

install: $(VENV)/.installed

$(VENV)/.tools: requirements-dev.txt
	scripts/system-packages
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile '$(TORCH)' -r requirements-dev.txt
	touch $@

$(VENV)/.installed: $(VENV)/.tools $(INPUTS)
	$(BIN)/pip install --no-build-isolation --no-deps -Cbuild-dir=$(BUILD) \
		-Ccmake.define.GRADAUDIT_TESTS=ON -Ccmake.define.GRADAUDIT_WERROR=$(if $(CI),ON,OFF) .
	touch $@

demo: install
	$(BIN)/gradaudit run configs/gpt.yaml
	@echo; echo "Now the same loop with a mistake, which must fail:"
	$(BIN)/gradaudit run configs/gpt_frozen_rate.yaml; test $$? -eq 1

test: install
	$(BUILD)/tests/gradaudit_tests --gtest_brief=1
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8

lint: install
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	scripts/tidy $(BUILD)

format: $(VENV)/.tools
	$(BIN)/clang-format -i $(CXX_FILES)
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .

# Needs a GPU.
sanitize: install
	for tool in memcheck racecheck; do \
		GRADAUDIT_REQUIRE_CUDA=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
			$(BUILD)/tests/gradaudit_tests --gtest_filter='Cuda*' || exit; \
	done

clean:
	rm -rf build $(VENV)
