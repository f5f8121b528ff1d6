# Every target builds the environment first, with whichever of these is installed.
CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool) 2>/dev/null)))
ENV ?= $(CURDIR)/.env
SPEC ?= environment.yml
READY = $(ENV)/.ready
RUN = tools/in-env "$(ENV)"
DEMO ?= earthpv-demo
# Which tests run under Windows' rules (tests/windows_mode.py): all, none, or by default the storage,
# team and dock tests.
WINDOWS ?= default

.PHONY: demo test test-windows test-qgis-3.40 test-oldest lint package bench bench-scale bench-worlds bench-real-roofs bench-composite
.PHONY: bench-key-latency bench-careless-pages
.PHONY: bench-review bench-team bench-tracing bench-regions bench-growth bench-forecast bench-field bench-rerun bench-self-selection
.PHONY: bench-everything bench-change bench-land-cover bench-aerial bench-aerial-waves check-live docs screenshots routes-tour qgis env

demo: env
	@$(RUN) python -m earthpv_qgis demo "$(DEMO)"

# Many tests start an interpreter, which should not compile the plugin again.
test: env
	$(RUN) env -u PYTHONDONTWRITEBYTECODE QT_QPA_PLATFORM=offscreen OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1 \
	  pytest -n 2 --dist worksteal --windows=$(WINDOWS) $(ARGS)

# Only the storage, team and dock tests, under Windows' rules. `test` includes them.
test-windows:
	$(MAKE) test ARGS="-m windows $(ARGS)"

# The oldest QGIS that the plugin supports, in an environment of its own.
test-qgis-3.40: build/qgis-3.40.yml
	$(MAKE) test SPEC=$< ENV="$(ENV)-3.40"

# That QGIS, with each library held at the oldest version that pyproject.toml allows.
test-oldest: build/oldest.yml
	$(MAKE) test SPEC=$< ENV="$(ENV)-oldest"

build/qgis-3.40.yml: environment.yml
	@mkdir -p build
	@sed 's/python=3.12/python=3.11/; s/qgis=3.44/qgis=3.40/' $< > $@

build/oldest.yml: build/qgis-3.40.yml pyproject.toml
	@{ cat $<; sed -n 's/^    "\(.*\)>=\(.*\)",$$/  - \1=\2/p' pyproject.toml; } > $@

lint: env
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) bandit -q -r earthpv_qgis

package: env
	@$(RUN) python tools/package.py

bench: env
	$(RUN) python -m benchmarks.speed
	$(RUN) python -m benchmarks.fast_paths
	$(RUN) python -m benchmarks.scale --copies 10

bench-everything: env
	$(RUN) python -m benchmarks.everything

bench-scale: env
	$(RUN) python -m benchmarks.scale
	$(RUN) python -m benchmarks.block_frame

bench-key-latency: env
	$(RUN) python -m benchmarks.key_latency

bench-careless-pages: env
	$(RUN) python -m benchmarks.careless_pages

bench-review bench-team bench-tracing bench-regions bench-growth bench-forecast bench-field bench-rerun: bench-%: env
	$(RUN) python -m benchmarks.$*

bench-self-selection: env
	$(RUN) python -m benchmarks.self_selection

bench-worlds: env
	$(RUN) python -m benchmarks.worlds
	$(RUN) python -m benchmarks.worlds --cases unfinished settings --draws 3

bench-real-roofs: env
	$(RUN) python -m benchmarks.peshawar
	$(RUN) python -m benchmarks.real_roofs

bench-composite: env
	$(RUN) python -m benchmarks.compositing

bench-change: env
	$(RUN) python -m benchmarks.change

bench-land-cover: env
	$(RUN) python -m benchmarks.land_cover

bench-aerial: env
	$(RUN) python -m benchmarks.aerial

bench-aerial-waves: env
	$(RUN) python -m benchmarks.aerial_waves

check-live: env
	$(RUN) python -m tools.check_live

docs: env
	$(RUN) python -m tools.make_reference
	$(RUN) python -m tools.make_model

screenshots: env
	$(RUN) xvfb-run -a -s "-screen 0 1366x768x24" python -m tools.screenshots

# DATA is a directory with the four files that tools/routes_tour.py names.
routes-tour: env
	EARTHPV_DATA="$(abspath $(or $(DATA),$(error Set DATA to the data directory)))" \
	  $(RUN) xvfb-run -a -s "-screen 0 1366x768x24" python -m tools.screenshots build/routes routes_tour

qgis: demo
	$(RUN) python -m tools.start_qgis "$(DEMO)"

env:
	@cmp -s $(SPEC) "$(READY)" || { \
	  test -n "$(CONDA)" || { echo "Install micromamba, mamba or conda first."; exit 1; }; \
	  if test -d "$(ENV)/conda-meta"; then verb=update; else verb="create -y"; fi; \
	  CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true "$(CONDA)" env $$verb -q -p "$(ENV)" -f $(SPEC) && \
	  cp $(SPEC) "$(READY)"; }
