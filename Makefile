PYTHON ?= python3
BIN := .venv/bin

# Compiling first spares each of pytest's workers from doing it.
COMPILE := -c "from evalsvc.evaluation.warm_up import warm_up; warm_up()"
RESOLVE := $(BIN)/uv pip compile --quiet --python-version 3.15 --no-header --no-annotate
ON_ALL_CORES := --numprocesses auto --dist loadfile

.PHONY: run test test-slow neighbours lint bench pins

run: .venv/has-service
	$(BIN)/evalsvc serve $(ARGS)

test: MARKS := not slow
test-slow: MARKS := slow
test test-slow: .venv/has-test
	$(BIN)/python -m compileall -q evalsvc
	$(BIN)/python $(COMPILE)
	$(BIN)/pytest $(ON_ALL_CORES) -m "$(MARKS)" $(ARGS)

# Resolves the package beside the latest release of each of these. Nothing is installed.
NEIGHBOURS := lightning mlflow supervision ultralytics

neighbours: .venv/has-test
	printf '%s\n' $(NEIGHBOURS) | $(RESOLVE) --no-deps - > .venv/neighbours.txt
	$(RESOLVE) --only-binary :all: pyproject.toml .venv/neighbours.txt > /dev/null

lint: .venv/has-lint .venv/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

BENCHMARKS ?= run footprint features scorings formats analyses load pages

bench: .venv/has-peers
	for name in $(if $(ARGS),run,$(BENCHMARKS)); do $(BIN)/python -m benchmarks.$$name $(ARGS) || exit; done

# Moves every pin to its newest release.
pins: .venv/has-test
	$(RESOLVE) pyproject.toml --all-extras --universal --upgrade --output-file constraints.txt

# ultrafast-pycocotools has no wheel for Python 3.15, so the peers run in a 3.14 environment.
.venv/has-peers: .venv/has-test
	$(BIN)/uv venv --quiet --clear --python 3.14 .venv/peers
	$(BIN)/uv pip install --quiet --python .venv/peers hotcoco numpy ultrafast-pycocotools vernier
	touch $@

.venv/has-service: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/has-%: .venv/has-service
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$*]'
	touch $@
