# Each target sets up the environment that it needs, in a .venv* folder here.
PYTHON ?= python3
LINUX := $(filter Linux,$(shell uname -s))
DRIVER := $(shell $(PYTHON) -c "import ctypes; ctypes.CDLL('libcuda.so.1'); print('yes')" 2>/dev/null)
PYTEST := -m pytest -q -n 2
LEVEL_1 := $(addprefix tests/,base ir runtime library cpu test_handler.py layers/selftest/test_cases.py)
LEVEL_2 := $(addprefix tests/,graph tensor images test_linear_context.py)
# Without the tests that take many minutes under emulation.
ON_ARM := -m "not long" -k "not winograd_is_within" tests/cpu/llvm tests/layers/test_whole_step.py

.PHONY: train test test-long parity lint docs test-numpy test-newest test-cuda13 test-aarch64 \
	gpu-model benchmark

train: .venv/$(if $(DRIVER),cuda12,base).ready
	.venv/bin/cudnnwrap train $(ARGS)

test: .venv/test.ready
	.venv/bin/python $(PYTEST) -m "not long" $(ARGS)
# A process has one libcuda.so.1, so beside a real driver the fake GPU needs a run of its own.
	$(if $(and $(DRIVER),$(if $(ARGS),,all)),.venv/bin/python $(PYTEST) -m "not long" --devices fake_gpu)

test-long: .venv/test.ready
	.venv/bin/python $(PYTEST) -m long
	.venv/bin/python $(PYTEST) -m "not long" -p tests.cycles $(LEVEL_1) tests/cuda/test_ownership.py

# Without the cpu extra's compiled code.
test-numpy: .venv/test.ready
	CUDNNWRAP_NUMPY_ONLY=1 .venv/bin/python $(PYTEST) --devices cpu $(LEVEL_1) $(LEVEL_2) tests/layers/test_whole_step.py

# jit reads bytecode, which differs from one Python to the next.
test-newest: .venv-newest/ready
	.venv-newest/bin/python $(PYTEST) --devices cpu tests/tensor/jit tests/layers/test_whole_step.py

parity: .venv-parity/ready
	.venv-parity/bin/python -m pytest -q tests/parity

lint: .venv/lint.ready
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

docs: .venv/docs.ready
	PATH="$$PWD/.venv/bin:$$PATH" mkdocs build

# The compiled code for Arm, under qemu-user. It needs apt.
test-aarch64: .venv-aarch64/ready
	.venv-aarch64/python $(PYTEST) --devices cpu $(or $(ARGS),$(ON_ARM))

# The wheels of CUDA 12 and 13 overwrite each other, so each has an environment.
test-cuda13: .venv-cuda13/ready
	.venv-cuda13/bin/python $(PYTEST) tests/fake_gpu tests/cuda $(LEVEL_1) tests/layers/test_whole_step.py

# Estimates from the machine code for an H100. It fails if a kernel breaks a limit.
gpu-model: .venv/test.ready
	.venv/bin/python -m benchmarks.gpu_model $(or $(ARGS),--workloads --ops --summary)

benchmark: .venv/test.ready .venv-parity/ready
	.venv-parity/bin/python -m pip install -q --group peers
	.venv-parity/bin/python -m pip install -q --no-deps openvino  # leaves out its telemetry
	.venv/bin/python -m benchmarks --peer-python .venv-parity/bin/python $(ARGS)

.PRECIOUS: %/made
%/made:
	@$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 11) and 'cudnnwrap needs Python 3.11 or newer: make PYTHON=python3.11')"
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install -q "pip>=25.1"
	@touch $@

.venv/base.ready: INSTALL = -e ".[cpu]"
.venv/cuda12.ready: INSTALL = -e ".[cuda12,cpu]"
.venv/test.ready: INSTALL = --group test -e $(if $(LINUX),".[cuda12]",.)
.venv/lint.ready: INSTALL = --group lint -e .
.venv/docs.ready: INSTALL = --group docs -e .
.venv-parity/ready: INSTALL = --group test --group parity -e .
.venv-newest/made: override PYTHON = $(or $(shell .ci/newest-python),$(error found no newer Python))
.venv-newest/ready: INSTALL = --group jit -e .
.venv-cuda13/ready: INSTALL = --group test -e ".[cuda13]"

.venv-aarch64/ready: .venv/made .ci/aarch64-python
	.ci/aarch64-python .venv-aarch64 .venv/bin/python \
	    ml-dtypes numpy pillow safetensors threadpoolctl tqdm llvmlite scipy hypothesis pytest pytest-xdist
	@touch $@

.venv/%.ready: .venv/made pyproject.toml
	.venv/bin/python -m pip install -q $(INSTALL)
	@touch $@

%/ready: %/made pyproject.toml
	$*/bin/python -m pip install -q $(INSTALL)
	@touch $@
