# ENV is the environment directory, and PROFILE is the profile that `make study` runs.
ENV ?= .env
PROFILE ?= params/quick.yaml
CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))
PYTHON ?= python3
PYTEST_ARGS ?= -n 2 --dist loadgroup --no-loadscope-reorder

BIN := $(ENV)/bin
ENV_STAMP := $(ENV)/.ready

.PHONY: study test test-floors lab bench explain results

study: $(ENV_STAMP)
	$(BIN)/nbsupport run $(PROFILE)

test: $(ENV_STAMP)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest $(PYTEST_ARGS)

# Runs the tests on the lowest Python and the lowest versions that pyproject.toml admits.
test-floors: build/uv
	build/uv/bin/uv venv --clear --python 3.11 build/floors
	build/uv/bin/uv pip install --python build/floors --resolution lowest-direct --editable ".[dev]"
	OMP_NUM_THREADS=1 build/floors/bin/pytest $(PYTEST_ARGS)

build/uv:
	$(PYTHON) -m pip install --target $@ uv

lab: $(ENV_STAMP)
	PATH="$(abspath $(BIN)):$$PATH" JUPYTER_PREFER_ENV_PATH=1 $(BIN)/jupyter lab

bench: $(ENV)/peers
	PYTHONPATH=$(ENV)/peers $(BIN)/python -m tests.benchmarks $(ARGS)

# Installed outside the environment, because their version pins would downgrade its packages.
$(ENV)/peers: | $(ENV_STAMP)
	$(BIN)/python -m pip install --no-deps --target $@ \
		foolbox==3.3.4 torchattacks==3.5.1 pyautoattack==0.2.0 eagerpy gitpython gitdb smmap

# The supplementary experiments of docs/results.md. Run the three full profiles first.
explain: $(ENV_STAMP)
	$(BIN)/python docs/results/explain.py depth
	for profile in mnist fashion_mnist cifar10; do \
		$(BIN)/python docs/results/explain.py svm $$profile && \
		$(BIN)/python docs/results/explain.py subsample $$profile || exit 1; \
	done

# Publishes the tables in runs/, and regenerates docs/results.md from them.
results: $(ENV_STAMP)
	$(BIN)/python docs/results/build.py --runs runs

$(ENV_STAMP): environment.yml pyproject.toml
ifneq ($(CONDA),)
	CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true "$(CONDA)" env \
		$(if $(wildcard $(ENV)/conda-meta),update,create) --prefix "$(abspath $(ENV))" --file environment.yml
	$(BIN)/python -m pip install --no-deps --no-build-isolation --editable .
else
	$(PYTHON) -m venv $(ENV)
	$(BIN)/python -m pip install --editable ".[dev]"
endif
	touch $@
