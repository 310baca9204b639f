# `make` installs what it needs and builds; `make demo`, `make test` and `make lint` go on from there.
PYTHON ?= python3
VENV ?= .venv
BUILD ?= build
CMAKE_FLAGS ?=

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
# Two tests at a time, whose idle threads must not spin on each other's cores.
CTEST := OMP_WAIT_POLICY=passive ctest --output-on-failure --no-tests=error --parallel 2

.PHONY: all demo test test-install sanitize lint format clean

all: $(VENV)/.installed
	cmake -S . -B $(BUILD) -G Ninja --log-level=NOTICE -DLINFUSE_TORCH=ON \
	  -DPython_EXECUTABLE=$(BIN)/python $(CMAKE_FLAGS)
	cmake --build $(BUILD) --target linfuse_torch

$(VENV)/.installed: pyproject.toml
	scripts/install-system-packages g++ ccache libdlpack-dev libhwy-dev libgtest-dev libgmock-dev
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade pip cmake ninja scikit-build-core
	$(BIN)/python -m pip install --no-build-isolation -C wheel.cmake=false --editable '.[dev]'
	touch $@

demo: all
	$(BIN)/python examples/demo.py

test: override CMAKE_FLAGS += -DLINFUSE_TESTS=ON
test: all
	cmake --build $(BUILD)
	$(CTEST) --test-dir $(BUILD)
	$(BIN)/python -m pytest

test-install: all
	cmake --build $(BUILD) --target linfuse
	scripts/check-install $(BUILD) $(filter-out -DLINFUSE_TESTS=ON,$(CMAKE_FLAGS))

# This is also the build without CUDA, which nothing else compiles where there is nvcc.
sanitize: $(VENV)/.installed
	cmake -S . -B $(BUILD)-sanitize -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=None \
	  -DLINFUSE_CUDA=OFF -DLINFUSE_TESTS=ON -DLINFUSE_STRICT=ON \
	  -DCMAKE_CXX_FLAGS="-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS"
	cmake --build $(BUILD)-sanitize
	$(CTEST) --test-dir $(BUILD)-sanitize --exclude-regex /cuda

lint: override CMAKE_FLAGS += -DLINFUSE_TESTS=ON
lint: all
	scripts/install-system-packages clang-format clang-tidy libomp-dev
	scripts/lint $(BUILD)

format: $(VENV)/.installed
	git ls-files -z '*.h' '*.c' '*.cpp' '*.cu' '*.cuh' | xargs -0 clang-format -i
	ruff format .

clean:
	rm -rf $(BUILD) python/linfuse/*.so
