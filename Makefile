PYTHON ?= python3
BIN := .venv/bin
ARM_TESTS := tests/pillars tests/ops tests/engine/test_engine.py tests/engine/test_integer.py tests/engine/test_screening.py
ARM_TESTS += tests/detect/test_decoding.py tests/detect/test_detector.py tests/detect/test_workers.py
# These run full-size networks, which is too slow under emulation.
ARM_TESTS += -k 'not validation_frame and not no_origin and not bundled and not steady_state'
ASCEND_TESTS := tests/gpu/test_ascend.py tests/gpu/test_self_check.py -k ascend -m ""

.PHONY: demo test test-slow test-gpu test-ascend test-npu test-ros test-arm bench bench-accuracy bench-ros bench-arm

demo: .venv/core.installed
	$(BIN)/pillarkit demo

test: .venv/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest

test-slow: .venv/test.installed
	$(BIN)/pytest -m slow

# In an environment of your own, since the build of PyTorch must suit the driver.
test-gpu:
	$(PYTHON) -m pip install --quiet --editable ".[onnxruntime]" hypothesis pytest shapely
	TRITON_INTERPRET=0 $(PYTHON) -m pytest tests/gpu
	$(PYTHON) -m benchmarks.gpu

# With no chip. One process cannot have both Triton's interpreter and its compiler.
test-ascend: build/ascend/installed
	TRITON_INTERPRET=0 build/ascend/bin/pytest tests/ascend
	TRITON_INTERPRET=1 build/ascend/bin/pytest $(ASCEND_TESTS)

# On an Ascend chip, in an environment of your own that has CANN, torch_npu and triton-ascend.
test-npu:
	$(PYTHON) -m pip install --quiet --editable . hypothesis pytest shapely
	TRITON_INTERPRET=0 $(PYTHON) -m pytest $(ASCEND_TESTS)
	$(PYTHON) -m benchmarks.ascend

# Against real rclpy, in an environment and a network namespace of their own. It needs CMake and a C++ compiler.
test-ros: build/ros/installed
	PILLARKIT_TEST_ROS=1 tools/ros-isolated.sh build/ros/bin/python -m pytest tests/ros

# The native run tells which kernels the tests need, and those are cross-compiled. Any other compiles under emulation.
test-arm: build/arm/python .venv/test.installed
	$(BIN)/pytest --quiet $(ARM_TESTS)
	$(BIN)/python -m tools.cross list build/arm/signatures
	NUMBA_CACHE_DIR=build/arm/cache $(BIN)/python -m tools.cross compile build/arm/signatures
	build/arm/python -m pytest $(ARM_TESTS)

# `make bench SECTIONS="reading nms"` measures only those.
bench: .venv/bench.installed
	$(BIN)/python -m benchmarks.report $(SECTIONS)

bench-accuracy: .venv/bench.installed
	$(BIN)/python -m benchmarks.accuracy

bench-ros: build/ros/installed
	tools/ros-isolated.sh build/ros/bin/python -m benchmarks.ros_node

bench-arm: build/arm/python .venv/core.installed
	$(BIN)/python -m benchmarks.cortex_a55

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/core.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

# triton-ascend installs as `triton`, so it goes in last, over any that came with torch. Its interpreter fails with NumPy 2.4.
build/ascend/installed: pyproject.toml
	$(PYTHON) -m venv build/ascend
	build/ascend/bin/pip install --quiet --editable . "numpy<2.4" torch==2.13.0 hypothesis pybind11 pytest shapely
	build/ascend/bin/pip uninstall --quiet --yes triton triton-ascend
	build/ascend/bin/pip install --quiet ascendnpu-ir==1.2.0 triton-ascend==3.2.0

build/ros/installed: pyproject.toml tools/ros-requirements.txt tools/ros_interfaces.py
	$(PYTHON) -m venv build/ros
	build/ros/bin/python -m pip install --quiet --editable ".[ros]" hypothesis pytest -r tools/ros-requirements.txt
	build/ros/bin/python tools/ros_interfaces.py
	touch $@

build/arm/python: pyproject.toml tools/arm-setup.sh | $(BIN)/python
	PYTHON=$(CURDIR)/$(BIN)/python tools/arm-setup.sh
