# Short names for nox calls. Pass arguments on with ARGS, as in: make fp8 ARGS="--tier pr"
PYTHON ?= python3
TOOLS := .tools
NOX ?= $(TOOLS)/bin/nox
SUITES := $(patsubst suites/%/suite.yaml,%,$(wildcard suites/*/suite.yaml))
# Nothing is bootstrapped when NOX names your own, as in: make smoke NOX="nox --no-venv"
READY := $(if $(filter $(TOOLS)/bin/nox,$(NOX)),$(TOOLS)/ready)
# make's process id, so that nox can stop when make is killed.
export ENGINEGATE_MAKE := $(shell echo $$PPID)

.PHONY: smoke docker-smoke test integration lines lint report drill pins $(SUITES)

smoke: $(READY)
	$(NOX) -- $(ARGS)

$(SUITES) integration lines lint report drill pins: $(READY)
	$(NOX) --sessions $@ -- $(ARGS)

docker-smoke: $(READY)
	ENGINEGATE_BASE='$(BASE)' $(NOX) --sessions $@ -- $(ARGS)

test: $(READY)
	$(NOX) --sessions tests -- $(ARGS)

$(TOOLS)/ready: ci/bootstrap.py ci/constraints.txt
	$(PYTHON) ci/bootstrap.py $(TOOLS)
	touch $@
