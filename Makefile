VERSION := $(shell cat .python-version)
IS_VERSION := -c 'import sys; sys.exit(not sys.version.startswith("$(VERSION)."))' 2>/dev/null
# The first Python of that version on the PATH, among uv's or among pyenv's. `make PYTHON=path` names another.
PYTHON ?= $$(for python in python$(VERSION) python3 python "$$(uv python find --system $(VERSION) 2>/dev/null)" \
	"$$(pyenv prefix $(VERSION) 2>/dev/null)/bin/python"; do "$$python" $(IS_VERSION) && echo "$$python" && break; done)
VENV := .venv
BIN := $(VENV)/bin
UV ?= $(shell command -v uv)
# uv compiles no bytecode by default, so with PYTHONDONTWRITEBYTECODE every import would compile its source again.
UV_INSTALL := "$(UV)" pip install --quiet --python $(BIN)/python $(if $(PYTHONDONTWRITEBYTECODE),--compile-bytecode)
# uv is faster, but does not read pip's configuration, such as a mirror. pip runs if uv is absent or fails.
install_packages = $(if $(UV),$(UV_INSTALL) $(1) || )$(BIN)/python -m pip install --quiet $(1)
# The test processes share the cores, so each gets one thread for its maths.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder
PLUGINS := $(patsubst %/pyproject.toml,%,$(wildcard plugins/*/pyproject.toml))
# The versions that QuPath 0.6 and 0.7 bundle. Each is installed in a separate directory.
OPENCV := $(addprefix $(VENV)/opencv/,4.10.0.84 4.11.0.86)
# Their Groovy versions come from conda-forge. Without micromamba and Java the scripts' tests skip.
GROOVY := $(if $(shell command -v micromamba),$(addprefix $(VENV)/groovy/,4_0_28 5_0_4))
# Each peer gets an environment of its own, from uv, which also finds or fetches an older Python.
PEERS ?= .peers
PEER_NAMES := wsinfer tiatoolbox lazyslide cell-networks
# WSInfer runs only TorchScript, which newer torch lacks.
wsinfer := wsinfer==0.6.1 'zarr<3' 'tiffslide<3' 'torch==2.12.*' torchvision timm
wsinfer_python := 3.11
tiatoolbox := tiatoolbox==2.1.3
lazyslide := lazyslide==0.13.0 torchvision timm
cell-networks := cellpose==4.3 instanseg-torch==0.1.2
DATA ?= $(error Give the directory that contains kather2016/ and glas/: make $@ DATA=path)

.PHONY: demo install check test lint docs bench bench-gpu accuracy models detector

demo: $(VENV)/.demo
	$(BIN)/histozoo demo

install: $(VENV)/.plugins

check: lint $(OPENCV)
	$(PYTEST) -m 'not slow'

test: $(VENV)/.dev $(OPENCV) $(GROOVY)
	$(PYTEST)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers auto
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/mkdocs build

bench: $(VENV)/.dev $(PEER_NAMES:%=$(PEERS)/%/.installed)
	$(BIN)/python benchmarks/slide_speed.py $(DATA) --peers $(PEERS)
	$(BIN)/python benchmarks/detection_speed.py $(DATA) --peers $(PEERS)
	$(BIN)/python benchmarks/features.py $(DATA)

bench-gpu: $(VENV)/.plugins
	$(BIN)/python benchmarks/gpu.py

accuracy: $(VENV)/.plugins
	$(BIN)/python benchmarks/accuracy.py $(DATA)

models: $(VENV)/.plugins
	$(BIN)/python scripts/build_models.py $(DATA)
	$(BIN)/python scripts/build_cell_models.py $(DATA)
	$(BIN)/python scripts/build_tissue_model.py $(DATA)

detector: $(VENV)/.plugins
	$(BIN)/python scripts/build_detector.py $(DATA) core/histozoo/builtin/detectors/unet/detector.onnx

# An environment of another Python, or of one that is gone, is made again.
ifneq ($(shell $(BIN)/python $(IS_VERSION) && echo fits),fits)
.PHONY: $(VENV)/.created
endif
$(VENV)/.created:
	@python="$(PYTHON)"; "$$python" $(IS_VERSION) || { \
		echo "histozoo needs Python $(VERSION): get it from python.org or with 'uv python install $(VERSION)', then run make again." >&2; \
		exit 1; }; "$$python" -m venv --clear $(VENV)
	touch $@

$(VENV)/.demo: $(VENV)/.created pyproject.toml plugins/gd-glcm/pyproject.toml
	$(call install_packages,-e . -e plugins/gd-glcm)
	touch $@

$(VENV)/.plugins: $(VENV)/.created pyproject.toml $(PLUGINS:=/pyproject.toml)
	$(call install_packages,-e '.[teach]' $(addprefix -e ,$(PLUGINS)))
	touch $@ $(VENV)/.demo

$(VENV)/.dev: $(VENV)/.plugins
	$(call install_packages,--group dev)
	touch $@

$(VENV)/opencv/%: $(VENV)/.created
	$(call install_packages,--upgrade --no-deps --target $@ opencv-python-headless==$*)

$(VENV)/groovy/%: $(VENV)/.created
	micromamba create --quiet --yes --no-deps --prefix $(abspath $@) --channel conda-forge groovy=$*

$(PEERS)/%/.installed: | $(VENV)/.created
	$(call install_packages,uv)
	$(BIN)/uv venv --quiet --clear --no-project --python $(or $($*_python),$(VERSION)) $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) $($*)
	touch $@
