BIN = .venv/bin
TARGET = cpu
ARCH = sm_90
CONDA = micromamba
OLDEST = $(CURDIR)/.venv-oldest
FRONT_ENDS = tests/frontends tests/api/test_layers.py tests/test_released.py

.PHONY: demo test test-breadth test-oldest lint stress records kit

demo: .venv/.examples
	$(BIN)/python examples/stereo.py

test: .venv/.test
	$(BIN)/pytest -n 2 --dist worksteal -m "not breadth"

# The longest checks, such as those of every kernel of the benchmark and every shipped record.
test-breadth: .venv/.test
	$(BIN)/pytest -n 2 --dist worksteal -m breadth

# The front ends on the oldest PyTorch and JAX that are supported. The seeded draws test kernels, and are left out.
test-oldest: $(OLDEST)/.test
	CONDA_PREFIX=$(OLDEST) $(OLDEST)/bin/pytest -n 2 --dist worksteal -k "not seeded" --ignore tests/frontends/test_tvm.py --ignore tests/frontends/test_convert.py $(FRONT_ENDS)

# mypy sees schedules/ as part of the package only in the installed layout.
lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typed && mkdir -p build/typed && cp -r tvmpatch build/typed && cp -r schedules tuning_logs build/typed/tvmpatch
	cd build/typed && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache tvmpatch

stress: .venv/.test
	$(BIN)/python -m tests.stress
	$(BIN)/python -m tests.stress --public --calls 2000

# The shipped records, for this machine or for TARGET. Run it with nothing else running.
records: .venv/.test
	for file in tvmpatch/bench/*.json; do $(BIN)/tvmpatch tune $$file --logs tuning_logs --target '$(TARGET)' || exit; done

# For a GPU machine with no TVM: see docs/tuning.md.
kit: .venv/.test
	rm -rf build/kit
	$(BIN)/tvmpatch kit -o build/kit --target cuda:$(ARCH) --conformance tests/conformance --candidates 4
	test $$(du -sb build/kit | cut -f1) -lt 40000000

$(BIN)/python:
	python3 -m venv .venv

.venv/.examples: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[examples]"
	touch $@

.venv/.test: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q torch==2.13.0 -e ".[test]"
	touch $@

# PyPI's builds of this PyTorch bring CUDA, and conda-forge has one for the CPU. CONDA may be conda or mamba too.
$(OLDEST)/.test: pyproject.toml
	$(CONDA) create -q -y -p $(OLDEST) --override-channels -c conda-forge python=3.11 pytorch-cpu=2.6.0 pip
	$(OLDEST)/bin/pip install -q -e . jax==0.5.0 onnx onnxruntime onnxscript hypothesis pytest pytest-xdist
	touch $@
