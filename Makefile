PYTHON ?= python3
OUT ?= out
BIN := .venv/bin
PEERS := .venv-peers/bin
OLDEST := .venv-oldest/bin
BIOME := npx --yes @biomejs/biome@2.6.12
METADATA := settings.ini setup.py pyproject.toml

.PHONY: report test quick oldest lab export bench docs

report: .venv/.installed  ## run the audit on the embedded digits
	$(BIN)/centroid-affinity report audit -o "$(OUT)"

test: .venv/.installed-dev  ## lint, type-check, and run every notebook and test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIOME) lint --error-on-warnings centroid_affinity/assets
	$(BIN)/mypy
	$(BIN)/pytest -n 2 --dist worksteal

quick: .venv/.installed-dev  ## the tests marked quick, which take about a minute
	$(BIN)/pytest -n 2 --dist worksteal -m quick tests/package

# uv compiles nothing, so let Python keep what it compiles.
oldest: export PYTHONDONTWRITEBYTECODE :=
oldest: .venv-oldest/.installed  ## the audit and the quick tests, on the lowest versions allowed
	$(OLDEST)/centroid-affinity report audit -o .venv-oldest/audit
	$(OLDEST)/pytest -n 2 --dist worksteal -m quick tests/package

lab: .venv/.installed-dev .venv/.installed-lab  ## open the notebooks
	$(BIN)/jupyter lab nbs

export: .venv/.installed-dev  ## format the notebooks and write the package from them
	$(BIN)/ruff format nbs
	$(BIN)/nbdev-export
	$(BIN)/nbdev-clean
	$(BIN)/python docs/api_reference.py

# DATA names a folder of images, and WORK some benchmarks: make bench DATA=imagenette WORK=families
bench: .venv-peers/.installed  ## check round trips through the peers, and time ourselves beside them
	$(PEERS)/pytest tests/peers
	$(PEERS)/centroid-affinity report benchmarks -o "$(OUT)/benchmarks" \
		$(if $(DATA),-p data "$(DATA)") $(if $(WORK),-p work "$(WORK)")

docs:  ## build the site in _site; needs Quarto
	quarto render

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: $(METADATA) | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e .
	touch $@

.venv/.installed-%: $(METADATA) | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".[$*]"
	touch $@ .venv/.installed

# The peers hold back matplotlib and transformers, so they get an environment of their own.
.venv-peers/.installed: $(METADATA)
	$(PYTHON) -m venv .venv-peers
	$(PEERS)/python -m pip install --quiet -e ".[peers]"
	touch $@

# uv takes the lowest version of each requirement in settings.ini, and the newest of all else.
.venv-oldest/.installed: $(METADATA) | .venv/.installed-dev
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-oldest
	$(BIN)/uv pip install --quiet --python $(OLDEST)/python --resolution lowest-direct -e .
	$(BIN)/uv pip install --quiet --python $(OLDEST)/python pytest pytest-xdist
	touch $@
