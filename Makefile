PYTHON ?= python3
BIN := .venv/bin
PACKAGES := allocator api cli controller domain inventory kube kubeletplugin runtime simulator vendors
VENV := .venv/ready
HOOKS := vendors/cdi_hooks/bin
READY := $(VENV) $(HOOKS)
INSTALL := GPUYARD_REQUIRE_HOOKS=$(filter Linux,$(shell uname)) $(BIN)/pip install --quiet --no-deps --no-build-isolation -e .

# An installed copy has byte code. Without it, the agent under test would take twice as long to start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo down test test-after-images test-unit test-unit-untraced coverage programs images check lint format soak roles bench week dist generate stubs lock clean

demo: $(READY) ## Pods get simulated GPUs on a throw-away cluster; KEEP=1 leaves it up
	@$(BIN)/python -m e2e demo $(if $(filter-out 0,$(KEEP)),--keep)

down: $(READY) ## Remove the cluster that `make demo KEEP=1` left
	@$(BIN)/python -m e2e down

SUITES := $(addprefix test-,agent chart maintenance week partitions migration inventory controller health soak kubectl)
.PHONY: $(SUITES)
IMAGE_SUITES := $(addprefix test-,agent week partitions maintenance chart soak)

# Five suites keep two cores busy, and each further cluster costs CPU just by being up. These need no image,
# so they run while the images are built. The demo's test checks that nothing on the machine changes, so it
# runs alone.
EARLY_SUITES := test-inventory test-controller
test: $(READY) ## Lint, types and every test
	@echo "Running the suites side by side; each prints when it has ended"
	@$(MAKE) --no-print-directory --jobs=5 --output-sync --keep-going \
		test-after-images lint test-unit-untraced $(EARLY_SUITES)
	$(BIN)/pytest e2e/suites/demo

# A make of its own starts these in their order, so that the longest come first and no core idles at the end.
test-after-images: images
	@$(MAKE) --no-print-directory --assume-old=images --assume-old=programs $(filter-out $(EARLY_SUITES),$(SUITES))

# Tracing would make the month of faults several times slower.
MONTH := tests/controller/test_month_of_faults.py
test-unit: $(READY)
	$(BIN)/coverage run -m pytest tests --ignore=$(MONTH)
	$(BIN)/coverage report --format=total
	$(BIN)/pytest $(MONTH)

# Tracing is slow, so `make test` does none, and `make check` traces only the unit tests' own process.
COVERED ?= test-unit-untraced $(SUITES)
COVERAGE_FOLDER := $(CURDIR)/build/coverage-all
coverage: $(READY) ## The coverage of all tests, with the daemons' processes; COVERED picks the targets
	@rm -rf $(COVERAGE_FOLDER) && mkdir -p $(COVERAGE_FOLDER)
	@COVERAGE_FOLDER=$(COVERAGE_FOLDER) PYTHONPATH=$(CURDIR)/e2e/sandbox/coverage_startup:$(CURDIR) \
		$(MAKE) --no-print-directory --jobs=3 --output-sync --keep-going $(COVERED)
	$(BIN)/coverage combine --quiet --data-file=$(COVERAGE_FOLDER)/coverage $(COVERAGE_FOLDER)
	$(BIN)/coverage report --data-file=$(COVERAGE_FOLDER)/coverage --skip-covered --fail-under=0

test-unit-untraced: $(READY)
	$(BIN)/pytest tests

$(SUITES): test-%: $(READY)
	$(BIN)/pytest e2e/suites/$*

# Downloads come first, since a test cannot make them from inside its cluster's network. Suites that need no
# image start while the images are still being built.
$(SUITES): programs
$(IMAGE_SUITES) soak week: images

programs: $(READY) ## Download Kubernetes and the sandbox's other programs into build/programs
	@$(BIN)/python -m e2e install

images: programs ## Build our image and the workloads' images
	@$(BIN)/python -m e2e install --image

check: lint test-unit ## Lint, types and the tests that need no cluster

soak: $(READY) ## Every fault under traffic, for MINUTES, in the order that SEED gives
	SOAK_MINUTES=$(or $(MINUTES),15) SOAK_SEED=$(SEED) $(BIN)/pytest --capture=no e2e/suites/soak

roles: $(READY) ## Run the tests, and name the verbs of the chart's roles that they did not use
	@rm -rf build/audit && mkdir -p build/audit
	@AUDIT_DIR=$(CURDIR)/build/audit $(MAKE) --no-print-directory test
	@$(BIN)/python -m hack.rbac_audit build/audit

dist: $(READY) ## The wheel and the chart, into build/dist; REPOSITORY and DIGEST name the chart's image
	@$(BIN)/python -m hack.release $(if $(REPOSITORY),--repository "$(REPOSITORY)") $(if $(DIGEST),--digest "$(DIGEST)")

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: $(READY)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: $(READY) ## Measure the agent and the controller; writes build/bench.json. PARTS picks some
	@$(BIN)/python -m e2e.benchmarks $(PARTS) $(if $(PEER),--peer "$(PEER)")

week: $(READY) ## Write the page "A week on call" and its picture from a run of e2e/suites/week
	WEEK_PAGE=docs/getting-started/on-call-week.md $(BIN)/pytest e2e/suites/week

generate: $(READY) ## Write the CRDs, the Kustomize base, the dashboards, the alerts and the reference pages
	@$(BIN)/python -m hack.generate

STUBS ?= .venv/src
stubs: $(READY) ## Generate the gRPC stubs from the .proto files
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m grpc_tools.protoc -I .venv/src \
		$(foreach out,python grpc_python mypy mypy_grpc,--$(out)_out=$(STUBS)) \
		$(addprefix gpuyard/,$(wildcard api/kubelet/*.proto))

COMPILE := uv pip compile --quiet --generate-hashes --no-header --universal --python-version 3.11 pyproject.toml
lock: ## Pin the dependencies; needs uv
	$(COMPILE) --extra dev -o requirements-dev.txt
	$(COMPILE) --constraint requirements-dev.txt --no-annotate --no-emit-package cel-expr-python -o requirements.txt

clean:
	rm -rf .venv build $(HOOKS) *.egg-info

$(HOOKS): setup.py $(wildcard vendors/cdi_hooks/*/*.[ch]) | $(VENV)
	@$(INSTALL)

$(VENV): pyproject.toml requirements-dev.txt
	@echo "Installing the Python dependencies into .venv"
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: set PYTHON")'
	@$(PYTHON) -m venv .venv
	@$(BIN)/pip install --quiet --no-deps --no-compile --require-hashes -r requirements-dev.txt
	@$(INSTALL)
	@$(BIN)/python -m compileall -qq -j 0 .venv/lib $(PACKAGES) || true
	@mkdir -p .venv/src/gpuyard
	@$(foreach name,$(PACKAGES),ln -sfn ../../../$(name) .venv/src/gpuyard/$(name);)
	@touch $@
