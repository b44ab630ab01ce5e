BIN = .venv/bin
TARGET = cpu
ARCH = sm_90

.PHONY: demo test lint stress records kit

demo: .venv/.examples
	$(BIN)/python examples/stereo.py

test: .venv/.test
	$(BIN)/pytest -n 2 --dist worksteal

# mypy sees schedules/ as part of the package only in the installed layout.
lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typed && mkdir -p build/typed && cp -r tvmpatch build/typed && cp -r schedules tuning_logs build/typed/tvmpatch
	cd build/typed && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache tvmpatch

stress: .venv/.test
	$(BIN)/python tests/stress.py

# The shipped records, for this machine or for TARGET. Run it with nothing else running.
records: .venv/.test
	for file in tvmpatch/bench/*.json; do $(BIN)/tvmpatch tune $$file --logs tuning_logs --target '$(TARGET)' || exit; done

# For a GPU machine with no TVM: see docs/tuning.md.
kit: .venv/.test
	rm -rf build/kit
	$(BIN)/tvmpatch kit -o build/kit --target cuda:$(ARCH) --conformance tests/conformance --candidates 6
	test $$(du -sb build/kit | cut -f1) -lt 40000000

$(BIN)/python:
	python3 -m venv .venv

.venv/.examples: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[examples]"
	touch $@

.venv/.test: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q torch==2.13.0 -e ".[test]"
	touch $@
