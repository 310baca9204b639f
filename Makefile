# `make` installs what it needs and builds; `make demo`, `make test` and `make lint` go on from there.
PYTHON ?= python3
VENV ?= .venv
BUILD ?= build
CMAKE_FLAGS ?=

# The CUDA kernels are built for this machine's GPUs, or not at all. TARGETS=all builds every one.
CARDS := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | \
  sed -nE 's/^9\.0$$/90a-real/p; s/^([89]|[1-9][0-9])\.([0-9])$$/\1\2-real/p' | sort -u | paste -sd';')
TARGETS ?= $(CARDS)
CUDA_FLAGS := -DLINFUSE_CUDA=$(if $(TARGETS),ON,OFF) \
  $(if $(filter-out all,$(TARGETS)),'-DCMAKE_CUDA_ARCHITECTURES=$(TARGETS)',-UCMAKE_CUDA_ARCHITECTURES)

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
# Two tests at a time, whose idle threads must not spin on each other's cores.
IN_PAIRS := OMP_WAIT_POLICY=passive
CTEST := $(IN_PAIRS) ctest --output-on-failure --no-tests=error --parallel 2

.PHONY: all configure demo test test-build test-cpp test-python test-install test-vllm sanitize \
  check-driver-calls lint lint-quick tidy format clean

all: configure
	cmake --build $(BUILD) --target linfuse_torch

configure: $(VENV)/.installed
	cmake -S . -B $(BUILD) -G Ninja --log-level=NOTICE -DLINFUSE_TORCH=ON \
	  -DPython_EXECUTABLE=$(BIN)/python $(CUDA_FLAGS) $(CMAKE_FLAGS)

$(VENV)/.installed: pyproject.toml
	scripts/install-system-packages g++ ccache libdlpack-dev libhwy-dev libgtest-dev libgmock-dev
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade pip cmake ninja scikit-build-core
	$(BIN)/python -m pip install --no-compile --no-build-isolation -C wheel.cmake=false --editable '.[dev]'
	touch $@

demo: all
	$(BIN)/python examples/demo.py

test: test-cpp test-python

test test-build test-cpp lint tidy: override CMAKE_FLAGS += -DLINFUSE_TESTS=ON
test-build: configure
	cmake --build $(BUILD)

test-cpp: test-build
	$(CTEST) --test-dir $(BUILD)

test-python: all
	$(IN_PAIRS) $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

test-install: all
	cmake --build $(BUILD) --target linfuse
	scripts/check-install $(BUILD) $(CUDA_FLAGS) $(CMAKE_FLAGS)

# vLLM pins PyTorch, so it gets an environment of its own.
$(VENV)-vllm/.installed: $(VENV)/.installed
	uv venv --quiet --allow-existing --python $(BIN)/python $(@D)
	uv pip install --quiet --python $(@D) scikit-build-core
	uv pip install --quiet --python $(@D) --no-build-isolation-package linfuse \
	  -C wheel.cmake=false --editable '.[vllm]'
	touch $@

test-vllm: all $(VENV)-vllm/.installed
	$(IN_PAIRS) VLLM_PYTHON=$(abspath $(VENV))-vllm/bin/python $(BIN)/python -m pytest tests/vllm \
	  --numprocesses 2 --dist loadfile

sanitize: $(VENV)/.installed
	cmake -S . -B $(BUILD)-sanitize -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=None \
	  -DLINFUSE_CUDA=OFF -DLINFUSE_TESTS=ON -DLINFUSE_STRICT=ON \
	  -DCMAKE_CXX_FLAGS="-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS"
	cmake --build $(BUILD)-sanitize
	$(CTEST) --test-dir $(BUILD)-sanitize --exclude-regex /cuda

check-driver-calls:
	scripts/check-driver-calls

lint: lint-quick tidy

lint-quick: $(VENV)/.installed
	scripts/install-system-packages clang-format
	scripts/lint

tidy: configure
	scripts/install-system-packages clang-tidy-22 libomp-22-dev
	scripts/tidy $(BUILD)

format: $(VENV)/.installed
	git ls-files -z '*.h' '*.c' '*.cpp' '*.cu' '*.cuh' | xargs -0 clang-format -i
	ruff format .

clean:
	rm -rf $(BUILD) python/linfuse/*.so
