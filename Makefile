# Each target installs what it needs into .venv. To use another environment: make test VENV=path
VENV ?= .venv
PEERS ?= .venv-peers
LOWEST ?= .venv-lowest
PYTHON ?= python3
WIDEST ?= avx512
TORCH = torch==2.13.0
BIN = $(VENV)/bin
# The tests start hundreds of interpreters, and each would compile the source anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test slow lowest lint docs seeds reference quick learning games speed cuda

demo: $(VENV)/.openspiel
	$(BIN)/everyturn train --config connect_four_search
	@echo "These commands need the environment: . $(BIN)/activate"

# Three processes fill two cores, since the tests of workers spend much of their time waiting.
test: lint docs
	$(BIN)/pytest -n 3 --dist loadgroup -m "not slow"

slow: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist loadgroup -m slow

# On a CPU without AVX-512, give a lower level: make seeds WIDEST=avx2
seeds: $(VENV)/.dev
	ATEN_CPU_CAPABILITY=avx2 $(BIN)/pytest -n 2 --seeds 0,1,2,3,4,5
	ATEN_CPU_CAPABILITY=$(WIDEST) $(BIN)/pytest -n 2 --seeds 0,6,7,8,9,10

lowest: $(LOWEST)/.installed
	$(LOWEST)/bin/pytest -n 3 --dist loadgroup

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict --quiet

reference: $(VENV)/.dev
	$(BIN)/python -m tools.reference

quick: $(VENV)/.dev
	$(BIN)/python -m benchmarks.quick

learning: $(VENV)/.dev $(VENV)/.box2d $(VENV)/.robotics $(VENV)/.mujoco
	$(BIN)/python -m benchmarks.baselines
	$(BIN)/python -m benchmarks.learning
	$(BIN)/python -m benchmarks.teams

games: $(VENV)/.dev
	$(BIN)/python -m benchmarks.games

cuda: $(VENV)/.dev
	$(BIN)/pytest tests/parts/compiling/test_cuda.py
	$(BIN)/python -m benchmarks.devices

speed: $(PEERS)/.installed
	$(PEERS)/bin/python -m benchmarks.speed

$(addprefix $(VENV)/.,dev openspiel box2d robotics mujoco): $(VENV)/.%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@

$(PEERS)/.installed: pyproject.toml
	test -x $(PEERS)/bin/python || $(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet $(TORCH)
	$(PEERS)/bin/pip install --quiet --editable ".[pettingzoo,plot,box2d,mujoco]" "ray[rllib]" stable-baselines3 sbx-rl "rltools[mkl]" cpprb mctx pgx chess
	touch $@

# Each lower bound in pyproject.toml becomes an exact pin. The bounds are those for Python 3.11.
$(LOWEST)/.installed: pyproject.toml
	test -x $(LOWEST)/bin/python || $(PYTHON) -m venv $(LOWEST)
	grep -oE '"[][a-z0-9-]+>=[0-9.]+' $< | sed -E 's/"|\[.*\]//g; s/>=/==/' > $(LOWEST)/pins.txt
	$(LOWEST)/bin/pip install --quiet $(TORCH)
	$(LOWEST)/bin/pip install --quiet --constraint $(LOWEST)/pins.txt --editable ".[test]"
	touch $@
