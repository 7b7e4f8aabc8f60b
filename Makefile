# `run` and `demo` share one virtual environment; the checks have another, with the tools in it.
PYTHON ?= python3
RUN := .venv/run
DEV := .venv/dev
FUZZ := .venv/fuzz
OLDEST := .venv/oldest
LOCK := .venv/lock
# A benchmark must not read the config file of whoever runs it.
ISOLATED := XDG_CONFIG_HOME=/dev/null

# UV=uv installs in a tenth of pip's time. It reads none of pip's settings, so it is not the default.
ifdef UV
VENV = $(UV) venv --quiet --allow-existing --python $(PYTHON)
install_in = $(UV) pip install --quiet --python $(1)
else
VENV = $(PYTHON) -m venv
install_in = $(1)/bin/pip install --quiet --disable-pip-version-check
endif

.PHONY: run demo test pytest compiled test-oldest soak fuzz test-image lock lint bench bench-reconcile bench-fleet bench-inspection bench-checking bench-recovery bench-bridge bench-page clean

# Flags go in ARGS: make run ARGS="--upstream http://127.0.0.1:3001"
run: $(RUN)/installed
	@exec $(RUN)/bin/duckbrain-proxy serve $(ARGS)

demo: $(RUN)/installed
	@$(RUN)/bin/duckbrain-proxy demo

test: $(DEV)/installed
	@$(MAKE) --no-print-directory -j2 lint pytest

# With bytecode, or every worker and every process that a test starts compiles the project again.
pytest: $(DEV)/installed
	PYTHONDONTWRITEBYTECODE= $(DEV)/bin/pytest -n 4 --dist worksteal -m "not slow" $(ARGS)

# The tests and what they import, once. Without this, each worker of a first run compiles them all.
compiled: $(DEV)/installed
	PYTHONDONTWRITEBYTECODE= $(DEV)/bin/pytest --collect-only -q | tail -n 1

test-oldest:
	rm -rf $(OLDEST)
	$(VENV) $(OLDEST)
	$(PYTHON) -m tests.oldest pins >$(OLDEST)/pins.txt
	$(call install_in,$(OLDEST)) --no-compile --requirement $(OLDEST)/pins.txt .
	$(OLDEST)/bin/python -m tests.oldest

soak: $(DEV)/installed
	$(DEV)/bin/pytest -n 2 -m slow
	$(DEV)/bin/python -W error -m tests.proof.soak $(ARGS)

# Three minutes each. The corpus, and any input that breaks a check, stay in $(FUZZ)/work.
fuzz: $(FUZZ)/installed
	$(FUZZ)/bin/python -m tests.fuzz guard $(FUZZ)/work -max_total_time=180 $(ARGS)
	$(FUZZ)/bin/python -m tests.fuzz ledger $(FUZZ)/work -max_total_time=180 $(ARGS)

# Apart from `test`: it needs root, buildah, mmdebstrap and the network.
test-image: $(RUN)/installed
	$(RUN)/bin/python -m docker.check_image $(ARGS)

# The versions that the image installs, for any platform and any Python from 3.11.
lock:
	$(PYTHON) -m venv $(LOCK)
	$(LOCK)/bin/pip install --quiet --disable-pip-version-check uv
	$(LOCK)/bin/uv pip compile --quiet --upgrade --universal --python-version 3.11 \
	  --annotation-style line --custom-compile-command 'make lock' --output-file docker/requirements.txt pyproject.toml

lint: $(DEV)/installed
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy
	$(DEV)/bin/mypy -p docker -p benchmarks
	$(DEV)/bin/lint-imports

bench: $(RUN)/installed
	$(ISOLATED) $(RUN)/bin/python -m benchmarks.speed $(ARGS)

bench-reconcile: $(RUN)/installed
	$(ISOLATED) $(RUN)/bin/python benchmarks/reconcile.py $(ARGS)

bench-checking: $(RUN)/installed
	$(ISOLATED) $(RUN)/bin/python -m benchmarks.checking $(ARGS)

bench-recovery: $(RUN)/installed
	$(ISOLATED) $(RUN)/bin/python -m benchmarks.recovery $(ARGS)

bench-bridge: $(DEV)/installed
	$(ISOLATED) $(DEV)/bin/python -m benchmarks.bridge $(ARGS)

bench-page: $(RUN)/installed
	$(ISOLATED) $(RUN)/bin/python -m benchmarks.page $(ARGS)

bench-fleet: $(RUN)/installed
	$(ISOLATED) $(RUN)/bin/python -m benchmarks.fleet $(ARGS)

bench-inspection: $(RUN)/installed
	$(ISOLATED) $(RUN)/bin/python benchmarks/inspection.py $(ARGS)

clean:
	rm -rf .venv

$(DEV)/installed: EXTRAS := [dev]
$(DEV)/installed: PIP_FLAGS := --no-compile
$(FUZZ)/installed: EXTRAS := [fuzz]
.venv/%/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(VENV) $(@D)
	$(call install_in,$(@D)) $(PIP_FLAGS) --editable '.$(EXTRAS)'
	@touch $@
