# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check
TARGET ?= cuda
RUN ?= --run
TARGET_TESTS := tests/serve tests/targets tests/native

.PHONY: demo test lint test-targets test-cuda test-drawn test-slow test-vision test-installs sweep fuzz soak bench survey gpu-suite cuda-standin arm-runtime mlx-headers

demo: .venv/.dev
	$(BIN)/python examples/resnet.py

test: lint
	$(BIN)/lit --quiet tests/lit
	$(BIN)/pytest --quiet --numprocesses auto --dist worksteal $(addprefix --ignore ,tests/cuda $(TARGET_TESTS)) $(ARGS)

test-targets: .venv/.dev
	$(BIN)/pytest --quiet --numprocesses auto --dist worksteal $(TARGET_TESTS) $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-cuda: .venv/.dev cuda-standin
	KILN_TEST_EXAMPLES=$${KILN_TEST_EXAMPLES:-30} $(BIN)/pytest --quiet --numprocesses auto \
		--dist worksteal tests/cuda $(ARGS)

test-drawn: .venv/.dev
	$(BIN)/pytest --quiet --numprocesses auto --dist worksteal --ignore tests/cuda -m drawn $(ARGS)

test-slow: .venv/.dev cuda-standin
	KILN_TEST_EXAMPLES=$${KILN_TEST_EXAMPLES:-6} $(BIN)/pytest --quiet --numprocesses auto --dist worksteal \
		-m "slow or drawn or hypothesis" --ignore tests/test_installs.py $(ARGS)

test-vision: .venv-bench/.ready
	.venv-bench/bin/pytest --quiet tests/vision tests/frontend/compat $(ARGS)

test-installs: .venv/.dev
	$(BIN)/pytest --quiet -m slow tests/test_installs.py

sweep: .venv/.dev cuda-standin
	PYTHONPATH=.:tests $(BIN)/python tests/sweeps/op_db.py $(ARGS)

fuzz: .venv/.dev cuda-standin
	PYTHONPATH=.:tests $(BIN)/python -m fuzz $(ARGS)

soak: .venv/.dev
	$(BIN)/python tests/sweeps/soak.py $(ARGS)

bench: .venv-bench/.ready
	.venv-bench/bin/python -m benchmarks $(ARGS)

survey: .venv-bench/.ready
	.venv-bench/bin/python -m benchmarks.survey $(ARGS)

gpu-suite: .venv/.dev
	$(BIN)/python -m benchmarks.gpu_suite build/gpu-suite-$(TARGET) $(ARGS) --target $(TARGET) $(RUN)

# IREE's runtime for Arm, which the tests run under QEMU.
arm-runtime: build/arm/iree
build/arm/iree: | .venv/.dev
	$(PIP) --no-deps --only-binary :all: --platform manylinux_2_28_aarch64 --target build/arm \
		$$(grep iree-base-runtime requirements-runtime.txt)
	chmod +x $@/_runtime_libs/iree-run-module

# MLX's kernels as source, to check the Metal stand-in against.
mlx-headers: build/mlx/mlx
build/mlx/mlx: | .venv/.dev
	$(PIP) --no-deps --only-binary :all: --platform macosx_14_0_arm64 --target build/mlx mlx-metal==0.32.5

STANDIN := build/cuda-standin
STANDIN_OBJECTS := $(patsubst tests/support/cuda_standin/%.cc,$(STANDIN)/%.o,$(wildcard tests/support/cuda_standin/*.cc))

cuda-standin: $(STANDIN)/libcuda.so

$(STANDIN)/libcuda.so: $(STANDIN)/libcuda.so.1
	ln -sf $(<F) $@

$(STANDIN)/libcuda.so.1: $(STANDIN_OBJECTS)
	g++ -shared -Wl,-soname,$(@F) -o $@ $^ -ldl

$(STANDIN)/%.o: tests/support/cuda_standin/%.cc $(wildcard tests/support/cuda_standin/*.h)
	@mkdir -p $(@D)
	g++ -std=c++17 -O3 -march=native -ffp-contract=off -frounding-math -fPIC -fvisibility=hidden \
		-Wall -c -o $@ $<

.venv/.dev: pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP) --editable '.[dev]'
	@# Arm's reference model. It pins an old NumPy that its programs do not need, and where it has
	@# no wheel, its tests skip.
	-$(PIP) --no-deps --only-binary :all: tosa-tools==2026.11.0
	@# CUTLASS's headers, to check the CUDA stand-in against. They need none of its dependencies.
	$(PIP) --no-deps nvidia-cutlass==4.2.0.0
	touch $@

# An environment of its own, since the torch that development pins has no torchvision.
.venv-bench/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet --disable-pip-version-check --editable '.[bench]'
	@# Without its telemetry package.
	.venv-bench/bin/pip install --quiet --disable-pip-version-check --no-deps openvino
	touch $@
