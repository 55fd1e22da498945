PYTHON ?= python3
VENV ?= .venv
LATEST_VENV ?= .tools/venv-latest
BENCH ?= speed
BIN := $(VENV)/bin
EXTRAS := cpu,train,ray,features,hub,dev
# OpenMP's idle threads would spin on the other worker's core. benchmarks/gpu.py runs the tests that need a GPU.
PYTEST = CUDA_VISIBLE_DEVICES= OMP_WAIT_POLICY=PASSIVE $(1)/bin/pytest -n 2 --dist loadfile $(ARGS)

.PHONY: demo test test-latest install-latest lint bench

demo: $(VENV)/.installed
	rm -rf demo/images
	$(BIN)/cgan export examples/fashion-mnist.pt -o demo/model.onnx
	$(BIN)/cgan sample demo/model.onnx -o demo/sheet.png
	$(BIN)/cgan generate demo/model.onnx -o demo/images -n 10000

test: $(VENV)/.installed
	$(call PYTEST,$(VENV))

# The same tests in a separate environment, on the newest torch and other dependencies instead of constraints.txt.
test-latest: install-latest
	$(call PYTEST,$(LATEST_VENV))

install-latest:
	$(PYTHON) -m venv $(LATEST_VENV)
	$(LATEST_VENV)/bin/pip install --no-compile --upgrade --upgrade-strategy eager -e '.[$(EXTRAS)]'
	$(LATEST_VENV)/bin/python -c "import torch; print('Testing with torch', torch.__version__)"

lint: $(VENV)/.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror cpp/*/*.cpp cpp/*/*.hpp cpp/*/*.h
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed
	$(BIN)/pip install -c constraints.txt -e '.[bench]'
	$(BIN)/python benchmarks/$(BENCH).py $(ARGS)

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --no-compile -c constraints.txt -e '.[$(EXTRAS)]'
	-$(BIN)/python -m compileall -qq -j0 $(VENV)/lib  # pip would use one core. Some packages ship invalid files.
	touch $@
