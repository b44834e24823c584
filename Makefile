BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
# Named after the version, so that an environment of another Python is replaced.
ENVIRONMENT := .venv/python-$(shell cat .python-version)

.PHONY: demo test lint install

# On the CPU, because `make install` does not install CUDA.
demo: .venv/installed
	$(BIN)/deeplab train --config demo --devices cpu --out runs/demo
	$(BIN)/deeplab eval runs/demo --devices cpu
	$(BIN)/deeplab predict runs/demo \
		"$$($(BIN)/python -m deeplab.datasets.synthetic)/images/val" \
		--devices cpu --overlay --out runs/demo/predictions

test: .venv/installed-extras
	$(BIN)/pytest -q

lint: .venv/installed-extras
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

$(ENVIRONMENT):
	@python=$$(PYTHON="$(PYTHON)" scripts/find_python.sh) && "$$python" -m venv --clear .venv
	@touch $@

.venv/installed: pyproject.toml constraints.txt $(ENVIRONMENT)
	$(INSTALL) .
	touch $@

.venv/installed-extras: pyproject.toml constraints.txt $(ENVIRONMENT)
	$(INSTALL) ".[onnx,tflite,dev]"
	touch $@ .venv/installed
