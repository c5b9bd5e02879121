# Pass arguments on with ARGS, as in: make smoke ARGS="--tier pr"
# Where enginegate and nox are already installed, as in the image: make smoke NOX="nox --no-venv"
PYTHON ?= python3
NOX ?= .tools/bin/nox
READY := $(if $(filter .tools/bin/nox,$(NOX)),.tools/ready)
SESSIONS := $(patsubst suites/%/suite.yaml,%,$(wildcard suites/*/suite.yaml)) report lint pins docker-smoke
# nox stops when this process does.
export ENGINEGATE_MAKE := $(shell echo $$PPID)
export ENGINEGATE_BASE := $(BASE)

.PHONY: smoke test $(SESSIONS)

smoke: $(READY)
	$(NOX) -- $(ARGS)

test: $(READY)
	$(NOX) --sessions tests -- $(ARGS)

$(SESSIONS): $(READY)
	$(NOX) --sessions $@ -- $(ARGS)

# The noxfile needs enginegate, but none of its dependencies.
.tools/ready: requirements.txt ci/constraints.txt
	$(PYTHON) -m venv --clear .tools || uv venv --clear --seed --python $(PYTHON) .tools
	.tools/bin/python -m pip install --quiet --constraint ci/constraints.txt nox uv
	.tools/bin/uv pip install --quiet --python .tools --no-deps --requirement requirements.txt
	touch $@
