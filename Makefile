# Each target does its own set-up: system packages, .venv with the package installed, the C build.

PYTHON ?= python3
BIN := .venv/bin
JOBS := $(shell nproc)

BUILD_PACKAGES := gcc libc6-dev pkg-config liburing-dev python3-dev python3-venv ca-certificates
TEST_PACKAGES := git g++ cmake ninja-build libcmocka-dev
LINT_PACKAGES := clang-format clang-tidy libomp-dev
ifeq ($(shell uname -m),x86_64)
TEST_PACKAGES += gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user
EMULATED_TESTS := tests/neon.sh
endif

# ThreadSanitizer understands OpenMP only through LLVM's runtime and its Archer tool.
THREAD_CHECKING = OMP_TOOL_LIBRARIES=$(shell clang -print-resource-dir)/../../libarcher.so \
    TSAN_OPTIONS=ignore_noninstrumented_modules=1

C_FILES := $(shell find bench examples include python src tests -name '*.[ch]' -o -name '*.cpp')

# Its wheel has ACL's headers, and the source against which Ascend's class is checked.
TORCH_NPU_VERSION := 2.14.0
TORCH_NPU := build/torch-npu-$(TORCH_NPU_VERSION)

PACKAGE_FILES := CMakeLists.txt $(shell find cmake include python src -type f -not -name '*.pyc')

.PHONY: demo test test-c test-python test-packaging test-gpu bench-gpu lint format clean
.PHONY: test-rig test-vendors test-threads build-tools test-tools lint-tools

demo: .venv/installed
	$(BIN)/python examples/finetune.py $(ARGS)

test: test-python test-c test-rig test-vendors test-packaging

test-c: test-tools
	cmake -S . -B build/test -G Ninja --log-level=WARNING -DEBB_TESTS=ON -DEBB_WERROR=ON
	cmake --build build/test
	ctest --test-dir build/test --output-on-failure -j $(JOBS)
	cmake -S . -B build/sanitized -G Ninja --log-level=WARNING -DEBB_TESTS=ON \
	    -DCMAKE_BUILD_TYPE=RelWithDebInfo -DEBB_SANITIZE=address,undefined
	cmake --build build/sanitized
	ctest --test-dir build/sanitized --output-on-failure -j $(JOBS)
	$(EMULATED_TESTS)

test-threads: test-tools
	scripts/system-packages.sh clang libclang-rt-dev libomp-dev
	cmake -S . -B build/threads -G Ninja --log-level=WARNING -DEBB_TESTS=ON \
	    -DCMAKE_C_COMPILER=clang -DCMAKE_BUILD_TYPE=RelWithDebInfo -DEBB_SANITIZE=thread
	cmake --build build/threads
	$(THREAD_CHECKING) ctest --test-dir build/threads --output-on-failure -j $(JOBS)

test-packaging: .venv/installed .venv/dev test-tools
	tests/packaging.sh $(BIN)/python

test-python: .venv/installed .venv/dev $(TORCH_NPU)/downloaded test-tools
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q --numprocesses=2 --dist=loadfile \
	    -m 'not thorough' $(ARGS)

# The rig exits with 77, and says why, if this PyTorch is not one that it can serve.
test-rig: .venv/installed .venv/dev test-tools
	OMP_WAIT_POLICY=passive PYTHON=$(BIN)/python tests/rig/run -m pytest -q \
	    -m 'not thorough' tests/python/device $(ARGS) || [ $$? = 77 ]

test-vendors: .venv/installed $(TORCH_NPU)/downloaded test-tools
	tests/vendors/declarations.sh $(BIN)/python $(TORCH_NPU)

# These two need only PyTorch, transformers, CMake, a compiler and a GPU or NPU, and no network.
test-gpu:
	PYTHON=$(PYTHON) scripts/run-in-place.sh tests/gpu/run.py $(ARGS)

bench-gpu:
	PYTHON=$(PYTHON) scripts/run-in-place.sh bench/gpu_step_time.py $(ARGS)

lint: .venv/dev lint-tools
	clang-format --dry-run --Werror $(C_FILES)
	cmake -S . -B build/lint -G Ninja --log-level=WARNING -DEBB_TESTS=ON -DEBB_PYTHON=ON \
	    -DPython_EXECUTABLE=$(abspath $(BIN)/python)
	printf '%s\n' $(filter-out tests/vendors/%,$(filter %.c,$(C_FILES))) | \
	    xargs -n 8 -P $(JOBS) clang-tidy -p build/lint --quiet
	PYTHON=$(BIN)/python tests/rig/tidy.sh
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

format: .venv/dev
	clang-format -i $(C_FILES)
	$(BIN)/ruff format

clean:
	rm -rf build dist

build-tools:
	@scripts/system-packages.sh $(BUILD_PACKAGES)

test-tools: build-tools
	@scripts/system-packages.sh $(TEST_PACKAGES)

lint-tools: test-tools
	@scripts/system-packages.sh $(LINT_PACKAGES)

.venv/created: | build-tools
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet 'pip>=25.1'
	touch $@

.venv/installed: .venv/created pyproject.toml $(PACKAGE_FILES)
	$(BIN)/pip install '.[examples]'
	touch $@

$(TORCH_NPU)/downloaded: | .venv/created
	$(BIN)/pip download --quiet --no-deps --only-binary=:all: --python-version=3.11 \
	    --dest=$(TORCH_NPU) torch-npu==$(TORCH_NPU_VERSION)
	touch $@

.venv/dev: pyproject.toml | .venv/installed
	$(BIN)/pip install --quiet --group dev
	touch $@
