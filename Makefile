# Each target sets up what it needs in a virtual environment, unless its comment says otherwise.
PYTHON ?= python3
CUDA_TORCH := torch==2.14.1
CUDA_VENV := .venv-cuda
ifneq ($(filter test-virtual-gpu,$(MAKECMDGOALS)),)
# Exported, since `build` calls make again with another goal.
export TORCH ?= $(CUDA_TORCH)
export VENV ?= $(CUDA_VENV)
endif
TORCH ?= torch==2.13.0
VENV ?= .venv
# Tests wait about half of the time, so two of pytest's workers share a core. 0 runs without workers.
WORKERS ?= 4

BIN := $(abspath $(VENV))/bin
# Compiling all of torch and transformers to bytecode would take longer than the rest.
INSTALL := $(BIN)/pip install --quiet --no-compile
# With the installed torch among the requirements, pip cannot replace it to satisfy a library.
INSTALLED_TORCH = "torch==$$($(BIN)/python -c 'import importlib.metadata as m; print(m.version("torch"))')"
# Without bytecode, every interpreter that a test starts would compile torch's sources anew. OpenMP's
# idle threads must not spin on cores that the workers share.
FOR_TESTS := env -u MAKEFLAGS -u PYTHONDONTWRITEBYTECODE OMP_WAIT_POLICY=passive
PYTEST = -m pytest --numprocesses=$(WORKERS) --dist=loadfile --no-loadscope-reorder $(PYTEST_ARGS)
IMPORT_PATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
CORE := build/core
PREVIOUS_COMMIT := 5f717e3
PREVIOUS_TREE := $(CURDIR)/build/release-0.3.0
JOBS := $(shell nproc)
CPP_FILES = $(shell find csrc .ci tests examples benchmarks -name '*.h' -o -name '*.cc')
loaded_by_torch = $(shell $(PYTHON) -c 'import torch; print(open("/proc/self/maps").read())' | grep -o '/.*/$(1)\.so.*' | sort -u)
MAKEFLAGS += --no-print-directory
export PATH := $(BIN):$(PATH)

.PHONY: demo wheel test test-all test-cpp test-quick test-long test-python test-version-bound test-in-cuda-venv test-previous-release test-virtual-gpu test-gpu build-sanitized test-sanitized fuzz bench-gpu bench-cpp bench-nccl docs lint format build build-for-python venv test-tools long-test-tools tools nccl-wheels clean

# make demo [MODEL=distilbert/distilbert-base-uncased-finetuned-sst-2-english] [TEXT=file]
demo: build
	$(if $(MODEL),$(INSTALL) transformers)
	$(BIN)/python examples/demo.py $(if $(MODEL),--model '$(MODEL)') $(if $(TEXT),'$(TEXT)')

# The C++ tests and the quick suite. tests/suites.py says which Python tests are in which suite.
test: test-cpp test-quick

# Every test, except those that need a real GPU or release 0.3.0.
test-all: test test-long test-sanitized test-in-cuda-venv

ifeq ($(MAKECMDGOALS),test)
# pip uses one core, so the C++ tests are built and run meanwhile. Two pips must not run at once.
# Recipes that call CMake clear MAKEFLAGS, since CMake sets its own number of jobs.
MAKEFLAGS += --jobs=2
build: test-tools
endif

test-cpp: $(CORE)/CMakeCache.txt
	MAKEFLAGS= cmake --build $(CORE) --parallel $(JOBS)
	$(CORE)/tests/cpp/multiworld_tests --gtest_brief=1

test-quick: build test-tools
	$(FOR_TESTS) $(BIN)/python $(PYTEST) --suite=quick

test-long: build tools nccl-wheels
	$(FOR_TESTS) $(BIN)/python $(PYTEST) --suite=long

# make test-python PYTEST_ARGS=tests/faults. It runs those tests, whatever their suite.
test-python: build tools nccl-wheels
	$(FOR_TESTS) $(BIN)/python $(PYTEST)

# make test-version-bound PYTHON=other/bin/python. It runs the tests that can depend on the version of
# torch or Python in that environment, which must have tests/requirements.txt, and installs nothing.
# With MULTIWORLD_PREBUILT=folder, it takes that multiworld/_native of an unpacked wheel instead of
# compiling.
test-version-bound: build-for-python
	$(FOR_TESTS) PYTHONPATH=$(IMPORT_PATH) DIFFERENTIAL_SEEDS=8:11 $(PYTHON) $(PYTEST) --suite=version-bound

# Builds release 0.3.0 from the git history. First that release shows that the stored samples are its
# own, and then it and this checkout must refuse each other.
test-previous-release: build tools
	test -d $(PREVIOUS_TREE) || git archive --prefix=build/release-0.3.0/ $(PREVIOUS_COMMIT) | tar -x
	cd $(PREVIOUS_TREE) && CCACHE_BASEDIR=$(PREVIOUS_TREE) $(BIN)/python setup.py --quiet build_ext --inplace
	cd $(PREVIOUS_TREE) && PYTHONPATH=$(PREVIOUS_TREE) $(BIN)/python -m pytest $(CURDIR)/tests/formats/test_stored_samples.py
	PREVIOUS_RELEASE=$(PREVIOUS_TREE) $(BIN)/python -m pytest tests/formats $(PYTEST_ARGS)

# make wheel [TORCHES="2.13.0 2.14.1"] [DOWNLOADS=folder]. It puts an sdist and a manylinux wheel in dist/.
DOWNLOADS ?= build/downloads
WHEEL_TOOLS = $(abspath $(DOWNLOADS))/tools-$(shell $(PYTHON) -c 'import sys; print(sys.implementation.cache_tag)')
wheel:
	test -x $(WHEEL_TOOLS)/bin/pip || $(PYTHON) -m venv $(WHEEL_TOOLS)
	$(WHEEL_TOOLS)/bin/pip install --quiet --requirement .ci/release/requirements.txt
	PATH="$(WHEEL_TOOLS)/bin:$$PATH" PYTHONPATH=.ci python -m release.build_wheel --downloads $(DOWNLOADS) $(TORCHES)

# These three need Clang with its runtime libraries.
build-sanitized:
	tests/sanitize.sh build

test-sanitized: build-sanitized
	tests/sanitize.sh test

# make fuzz [FUZZ_SECONDS=60] [FUZZ_TARGETS="membership rings"]
fuzz: build-sanitized
	tests/sanitize.sh fuzz $(or $(FUZZ_SECONDS),60) $(FUZZ_TARGETS)

# Needs no GPU, but a CUDA build of torch, which gets an environment of its own unless VENV names one.
test-virtual-gpu: build long-test-tools
	$(FOR_TESTS) tests/virtual_gpu/run --gpus 8 python $(PYTEST) --suite=gpu

test-in-cuda-venv:
	$(MAKE) test-virtual-gpu TORCH=$(CUDA_TORCH) VENV=$(CUDA_VENV)

# For a machine with a GPU and no network: it uses that machine's Python and torch as they are.
# make test-gpu [STAGES="1 2 3 rest" or STAGES=failed] [RESULTS=folder] [PREVIOUS=folder] [DEADLINE=540]
test-gpu:
	@PYTHONPATH=$(CURDIR)/tests:$(IMPORT_PATH) $(PYTHON) -m gpu.runner \
	  --results '$(or $(RESULTS),build/gpu)' --previous '$(or $(PREVIOUS),build/gpu)' \
	  $(if $(STAGES),--stages $(STAGES)) --seconds $(or $(DEADLINE),540) -- $(PYTEST_ARGS)

# make bench-gpu [BENCH_ARGS="--ranks 2"]. Like test-gpu, it installs nothing.
bench-gpu:
	$(PYTHON) setup.py --quiet build_ext --inplace
	PYTHONPATH=$(IMPORT_PATH) $(PYTHON) benchmarks/python/gpu.py $(BENCH_ARGS)

# make bench-cpp [RANKS=2] [BENCH_ARGS="operations 4 1048576"]
bench-cpp: tools
	cmake -S . -B build/bench -DMULTIWORLD_BENCHMARKS=ON -DMPI_HOME=$(abspath $(VENV))
	cmake --build build/bench --parallel $(JOBS) --target multiworld_bench
	mpiexec -n $(or $(RANKS),2) build/bench/benchmarks/cpp/multiworld_bench $(BENCH_ARGS)

# make bench-nccl [RANKS=2] [BENCH_ARGS="4 1048576"]. Like test-gpu, it installs nothing.
bench-nccl:
	cmake -S . -B build/bench -DMULTIWORLD_BENCHMARKS=ON
	cmake --build build/bench --parallel $(JOBS) --target multiworld_bench_nccl
	build/bench/benchmarks/cpp/multiworld_bench_nccl \
	  "$(call loaded_by_torch,libnccl)" "$(call loaded_by_torch,libcudart)" $(or $(RANKS),2) $(BENCH_ARGS)

# The reference is drawn from the source, so nothing needs to be compiled.
docs: tools
	NO_MKDOCS_2_WARNING=1 mkdocs build

lint: build tools
	ruff check
	ruff format --check
	mypy
	clang-format --dry-run --Werror $(CPP_FILES)
	$(BIN)/python .ci/tidy.py

format: tools
	ruff check --fix --quiet || true
	ruff format
	clang-format -i $(CPP_FILES)

# Compiles before pip installs, since pip would hide the progress of the first few minutes.
build: $(VENV)/.created
	MAKEFLAGS= $(BIN)/python setup.py --quiet build_ext --inplace
	@$(MAKE) --silent $(VENV)/.installed

# The egg-info gives torch the entry point of a package that is not installed.
build-for-python:
	$(PYTHON) setup.py --quiet build_ext --inplace egg_info

venv: $(VENV)/.created

test-tools: $(VENV)/.test-tools

long-test-tools: $(VENV)/.long-test-tools

tools: $(VENV)/.tools

nccl-wheels: $(VENV)/.created
	PYTHON=$(BIN)/python third_party/install_nccl.sh

clean:
	rm -rf build dist multiworld/_native

$(VENV)/.created:
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) '$(TORCH)' numpy 'setuptools>=77'
	cmake --version > /dev/null 2>&1 || $(INSTALL) cmake
	touch $@

$(VENV)/.installed: $(VENV)/.created pyproject.toml
	$(INSTALL) --no-build-isolation --no-deps --editable .
	touch $@

$(VENV)/.test-tools: tests/requirements.txt $(VENV)/.created
	$(INSTALL) --requirement $< $(INSTALLED_TORCH)
	touch $@

$(VENV)/.long-test-tools: tests/requirements-long.txt $(VENV)/.test-tools
	$(INSTALL) --requirement $< $(INSTALLED_TORCH)
	touch $@

$(VENV)/.tools: requirements-dev.txt $(VENV)/.long-test-tools
	$(INSTALL) --requirement $< $(INSTALLED_TORCH)
	touch $@

$(CORE)/CMakeCache.txt: | $(if $(shell command -v cmake),,$(VENV)/.created)
	third_party/unpack_googletest.sh build/googletest
	cmake -S . -B $(CORE) -DMULTIWORLD_TESTS=ON -DMULTIWORLD_WERROR=ON \
	  -DCMAKE_PREFIX_PATH=$(abspath build/googletest/usr)
