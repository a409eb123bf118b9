# `make demo` and `make test` set up all they need in .venv.
PYTHON ?= python3
TORCH ?= torch>=2.11
CLANG ?= clang++
FUZZING ?= -max_total_time=300 -timeout=10
VENV := .venv
BIN := $(VENV)/bin
BUILD := build/dev

export PATH := $(abspath $(BIN)):$(PATH)

# Some tests start dozens of processes, and each would compile torch's Python again.
unexport PYTHONDONTWRITEBYTECODE

ifeq ($(GRADAUDIT_CUDA)$(shell command -v nvcc nvidia-smi)$(wildcard /usr/local/cuda/bin/nvcc),)
$(info There is neither a GPU nor nvcc, so this builds for the CPU alone.)
export GRADAUDIT_CUDA := OFF
endif

FOLDERS := src shield hooks checks library python tests examples
CXX_FILES := $(shell find $(FOLDERS) -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
INPUTS := $(CXX_FILES) CMakeLists.txt pyproject.toml $(wildcard cmake/*.* */CMakeLists.txt) \
	$(shell find python/gradaudit -type f -not -name '*.pyc')
WITHOUT_TORCH := -GNinja -DGRADAUDIT_PYTHON=OFF -DGRADAUDIT_CUDA=OFF -DGRADAUDIT_TESTS=ON

.PHONY: install demo test test-all lint format sanitize sanitize-cpu fuzz clean

install: $(VENV)/.installed

$(VENV)/.tools: requirements-dev.txt
	scripts/system-packages
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile '$(TORCH)' -r requirements-dev.txt
	touch $@

$(VENV)/.installed: $(VENV)/.tools $(INPUTS)
	$(BIN)/pip install --no-build-isolation --no-deps -Cbuild-dir=$(BUILD) \
		-Ccmake.define.GRADAUDIT_TESTS=ON -Ccmake.define.GRADAUDIT_LIBRARY=ON \
		-Ccmake.define.GRADAUDIT_WERROR=$(if $(CI),ON,OFF) .
	touch $@

# The C++ example, built as a user would: against the installed package.
build/example/build.ninja: $(VENV)/.installed
	$(BIN)/cmake --install $(BUILD) --component library --prefix build/prefix >/dev/null
	$(BIN)/cmake -S examples/cpp -B $(@D) -GNinja -DCMAKE_PREFIX_PATH=$(abspath build/prefix) \
		-DCMAKE_EXPORT_COMPILE_COMMANDS=ON

demo: install
	$(BIN)/gradaudit run configs/gpt.yaml
	@echo; echo "Now the same loop with a mistake, which must fail:"
	$(BIN)/gradaudit run configs/gpt_frozen_rate.yaml; test $$? -eq 1

test: install build/example/build.ninja
	$(BUILD)/tests/gradaudit_tests --gtest_brief=1
	$(BIN)/cmake --build build/example
	$(BIN)/ctest --test-dir build/example --output-on-failure
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal -m 'not slow'

test-all: test
	$(BIN)/pip install --quiet accelerate lightning mlflow-skinny peft tensordict timm trl wandb
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 -m slow

lint: install build/example/build.ninja
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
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

sanitize-cpu:
	cmake -B build/asan $(WITHOUT_TORCH) -DGRADAUDIT_SANITIZE=address,undefined
	cmake --build build/asan && build/asan/tests/gradaudit_tests --gtest_brief=1
	cmake -B build/tsan $(WITHOUT_TORCH) -DGRADAUDIT_SANITIZE=thread
	cmake --build build/tsan && build/tsan/tests/gradaudit_tests --gtest_filter='Log*'

fuzz:
	cmake -B build/fuzz $(WITHOUT_TORCH) -DCMAKE_CXX_COMPILER=$(CLANG) \
		-DGRADAUDIT_SANITIZE=fuzzer-no-link,address,undefined
	cmake --build build/fuzz --target config_fuzzer trace_fuzzer
	mkdir -p build/fuzz/config build/fuzz/trace
	cd build/fuzz && tests/config_fuzzer $(FUZZING) config ../../configs
	cd build/fuzz && tests/trace_fuzzer $(FUZZING) trace ../../tests/traces/format1/rank0/run

clean:
	rm -rf build $(VENV)
