# Each interpreter and flavour gets its own environment and build folder under build/.
PYTHON ?= python3
FLAVOUR ?= release
TAG := $(shell $(PYTHON) -c "import sys; print(sys.implementation.cache_tag + sys.abiflags)")
HOME_DIR := build/$(TAG)-$(FLAVOUR)
VENV := $(HOME_DIR)/venv
RUN := $(VENV)/bin/python
PIP := $(RUN) -m pip install --quiet
CPP := $(shell find src/cpp -type f)
BUILD_OPTIONS ?=

.PHONY: demo test build

demo: build
	$(RUN) -m pytbbobs demo

test: build $(HOME_DIR)/test.group
	$(RUN) -m pytest $(TESTS)

build: $(HOME_DIR)/built

$(RUN):
	$(PYTHON) -m venv $(VENV)
	$(PIP) "pip>=25.1"

$(HOME_DIR)/%.group: pyproject.toml | $(RUN)
	$(PIP) --group $*
	touch $@

# Editable, so only a change to the C++ needs this; Ninja then rebuilds what changed.
$(HOME_DIR)/built: $(HOME_DIR)/build.group CMakeLists.txt cmake/onetbb.cmake $(CPP)
	PATH="$(abspath $(VENV))/bin:$$PATH" $(PIP) --no-build-isolation --editable . \
		-Cbuild-dir=$(HOME_DIR)/cmake -Ceditable.mode=redirect $(BUILD_OPTIONS)
	touch $@
