# `make demo` and `make test` set up what they need in .venv.
PYTHON ?= python3
TORCH ?= torch>=2.11
CLANG ?= clang++
FUZZING ?= -max_total_time=300 -timeout=10
VENV := .venv
BIN := $(VENV)/bin
BUILD := build/dev

# The wheel has a shim for each of these, and code for each of these GPUs and their later kin.
RELEASES ?= 2.11.0 2.12.0 2.12.1 2.13.0 2.14.0 2.14.1 2.15.0 2.16.0
WHEEL_GPUS ?= 75-real;80-real;90-real;100-real;120

export PATH := $(abspath $(BIN)):$(PATH)

# Some tests start dozens of processes, and each would compile torch's Python again.
unexport PYTHONDONTWRITEBYTECODE

ifeq ($(GRADAUDIT_CUDA)$(shell command -v nvcc nvidia-smi)$(wildcard /usr/local/cuda/bin/nvcc),)
$(info There is neither a GPU nor nvcc, so this builds for the CPU alone.)
export GRADAUDIT_CUDA := OFF
endif

FOLDERS := src shield hooks checks library python tests examples
CXX_FILES := $(shell find $(FOLDERS) -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
INPUTS := $(CXX_FILES) CMakeLists.txt pyproject.toml $(wildcard cmake/*.*) \
	$(shell find $(FOLDERS) -name CMakeLists.txt) \
	$(shell find python/gradaudit -type f -not -name '*.pyc')
OWN_TORCH = $$(echo $(abspath $(VENV))/lib/python3*/site-packages/torch)
WITHOUT_TORCH := -GNinja -DGRADAUDIT_PYTHON=OFF -DGRADAUDIT_CUDA=OFF -DGRADAUDIT_TESTS=ON

.PHONY: install demo wheel test test-oldest test-all lint format sanitize sanitize-cpu fuzz clean

install: $(VENV)/.installed

$(BIN)/pip:
	scripts/system-packages
	$(PYTHON) -m venv $(VENV)

$(VENV)/.torch: | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile '$(TORCH)' numpy 'rich>=13'
	touch $@

$(VENV)/.tools: requirements-dev.txt $(VENV)/.torch
	scripts/system-packages --with-tests
	$(BIN)/pip install --quiet --no-compile -r requirements-dev.txt
	touch $@

$(VENV)/.installed: $(VENV)/.tools $(INPUTS)
	$(BIN)/pip install --no-build-isolation --no-deps -Cbuild-dir=$(BUILD) \
		-Ccmake.define.TORCH_ROOT=$(OWN_TORCH) \
		-Ccmake.define.GRADAUDIT_TESTS=ON -Ccmake.define.GRADAUDIT_LIBRARY=ON \
		-Ccmake.define.GRADAUDIT_WERROR=$(if $(CI),ON,OFF) .
	touch $@ $(VENV)/.demo

# As a user installs it. The build needs no torch, so both go at once.
$(VENV)/.demo: $(INPUTS) | $(BIN)/pip
	$(MAKE) -j2 --no-print-directory $(VENV)/.torch $(VENV)/.package
	rm -f $(VENV)/.installed
	touch $@

.PHONY: $(VENV)/.package
$(VENV)/.package:
	GRADAUDIT_CUDA=$(or $(GRADAUDIT_CUDA),$(if $(shell command -v nvidia-smi),ON,OFF)) \
		$(BIN)/pip install --no-deps .

# The C++ example, built as a user would: against the installed package.
build/example/build.ninja: $(VENV)/.installed
	$(BIN)/cmake --install $(BUILD) --component library --prefix build/prefix >/dev/null
	$(BIN)/cmake -S examples/cpp -B $(@D) -GNinja -DCMAKE_PREFIX_PATH=$(abspath build/prefix) \
		-DCMAKE_EXPORT_COMPILE_COMMANDS=ON

# One release of torch, without what it depends on.
build/torch/%: | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target $@.part torch==$*
	mv $@.part $@

# With its own CUDA libraries, which it loads even without a GPU.
build/oldest: | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --upgrade --target $@.part torch==$(firstword $(RELEASES))
	mv $@.part $@

demo: $(VENV)/.demo
	$(BIN)/gradaudit run configs/gpt.yaml
	@echo; echo "Now the same loop with a mistake, which must fail:"
	$(BIN)/gradaudit run configs/gpt_frozen_rate.yaml; test $$? -eq 1

wheel: $(RELEASES:%=build/torch/%) | $(BIN)/pip
	$(BIN)/pip install --quiet auditwheel patchelf
	rm -rf build/wheel
	TORCH_ROOT=$$(echo $(abspath $(^:%=%/torch)) | tr ' ' :) CUDAARCHS='$(WHEEL_GPUS)' \
		GRADAUDIT_CUDA=ON $(BIN)/pip wheel --no-deps --wheel-dir build/wheel .
	$(BIN)/auditwheel repair --wheel-dir dist \
		--exclude 'libtorch*' --exclude libc10.so --exclude libgomp.so.1 build/wheel/*.whl

test: install build/example/build.ninja
	$(BUILD)/tests/gradaudit_tests --gtest_brief=1
	$(BIN)/cmake --build build/example
	$(BIN)/ctest --test-dir build/example --output-on-failure
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal -m 'not slow'

# The installed package has no shim for it, so this also builds one as a first import does.
test-oldest: install build/oldest
	PYTHONPATH=$(abspath build/oldest) XDG_CACHE_HOME=$(abspath build/cache) $(BIN)/gradaudit doctor

test-all: test test-oldest
	$(BIN)/pip install --quiet accelerate lightning mlflow-skinny peft tensordict timm trl uv wandb
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 -m slow

# clang-tidy needs a command for each file, and so also shows that each compiles by itself.
build/lint/build.ninja: $(VENV)/.installed
	$(BIN)/cmake -B $(@D) -GNinja -DGRADAUDIT_UNITY=OFF -DGRADAUDIT_TESTS=ON -DGRADAUDIT_LIBRARY=ON \
		-DGRADAUDIT_CUDA=$(or $(GRADAUDIT_CUDA),AUTO) -DTORCH_ROOT=$(OWN_TORCH) \
		-DPython_EXECUTABLE=$(abspath $(BIN))/python >/dev/null

lint: build/lint/build.ninja build/example/build.ninja
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	scripts/tidy build/lint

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

# Unoptimised, since building takes far longer than the tests.
sanitize-cpu: WITHOUT_TORCH += -DCMAKE_BUILD_TYPE=None
sanitize-cpu: $(VENV)/.tools
	cmake -B build/asan $(WITHOUT_TORCH) -DGRADAUDIT_SANITIZE=address,undefined
	cmake --build build/asan --target gradaudit_tests
	build/asan/tests/gradaudit_tests --gtest_brief=1
	cmake -B build/tsan $(WITHOUT_TORCH) -DGRADAUDIT_SANITIZE=thread
	cmake --build build/tsan --target log_tests
	build/tsan/tests/log_tests --gtest_brief=1

fuzz:
	cmake -B build/fuzz $(WITHOUT_TORCH) -DCMAKE_CXX_COMPILER=$(CLANG) \
		-DGRADAUDIT_SANITIZE=fuzzer-no-link,address,undefined
	cmake --build build/fuzz --target config_fuzzer trace_fuzzer
	mkdir -p build/fuzz/config build/fuzz/trace
	cd build/fuzz && tests/config_fuzzer $(FUZZING) config ../../configs
	cd build/fuzz && tests/trace_fuzzer $(FUZZING) trace ../../tests/traces/format1/rank0/run

clean:
	rm -rf build $(VENV)
