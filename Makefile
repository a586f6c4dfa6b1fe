PYTHON ?= python3
BIN := .venv/bin
# The torch that the tests are pinned to. It goes into .venv only: the package asks for no version.
TORCH ?= torch==2.13.0

# A file's tests stay on one core, since they share engine starts.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: setup engines older-vllm llama-cpp older-llama-cpp browser demo lab lint test test-fast real-bugs accuracy families sglang-families triton-sweep llama-cpp-sweep thresholds bench gpu-check notebooks clean

setup: .venv/.ready

.venv/.ready: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q --upgrade pip
	$(BIN)/python -c "import torch" 2>/dev/null || $(BIN)/python -m pip install -q "$(TORCH)"
	$(BIN)/python -m pip install -q -e ".[dev]"
	touch $@

engines: .engines/gptqmodel/.ready .engines/vllm/.ready .engines/sglang/.ready .engines/torchao/.ready

.engines/sglang/.ready: .engines/vllm/.ready

# For the tests alone: the oldest release that runs on the stand-ins, laid over .engines/vllm.
older-vllm: .engines/vllm-0.33/.ready

.engines/vllm-0.33/.ready:
	$(PYTHON) -m pip install -q --no-deps --no-compile --upgrade --target $(@D) vllm==0.33.0
	touch $@

# For the tests alone. Inside .venv, transformers would import it at every start.
.engines/torchao/.ready:
	$(PYTHON) -m pip install -q --no-deps --upgrade --target $(@D) torchao==0.18.0
	touch $@

.engines/%/.ready: scripts/build-engine
	PYTHON=$(PYTHON) scripts/build-engine $*

# conda-forge's llama.cpp, with lavapipe to run its Vulkan shaders on a CPU.
llama-cpp: .engines/llama.cpp/.ready

.engines/llama.cpp/.ready: scripts/build-llama-cpp
	scripts/build-llama-cpp

# For the tests alone: the last build that has the converter, and those around a real bug.
older-llama-cpp: .engines/llama.cpp/.ready
	scripts/build-llama-cpp 8224 7423 7327

browser:
	scripts/install-browser

# The verdict is `collapse`, so the command's own exit status is 1.
demo: setup
	rm -f out/demo.html
	$(BIN)/workbench compare EleutherAI/pythia-160m --a dtype=fp32 --b dtype=fp16,attention=eager \
		--html out/demo.html; test $$? -eq 1 && test -s out/demo.html

lab: setup
	$(BIN)/jupyter lab --ip 127.0.0.1 notebooks

node_modules/.ready: package.json
	npm install --silent --no-package-lock --no-audit --no-fund
	touch $@

lint: setup node_modules/.ready
	npm run --silent lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: setup engines older-vllm older-llama-cpp browser
	$(BIN)/python -m compileall -q workbench benchmarks  # once, and not in every worker
	$(PYTEST)

test-fast: setup
	$(PYTEST) -m "not slow"

real-bugs: setup .engines/vllm/.ready older-llama-cpp
	$(BIN)/python -m benchmarks.releases.score
	$(BIN)/python -m benchmarks.releases.in_vllm
	$(BIN)/python -m benchmarks.llama_cpp.bugs

accuracy: setup engines
	$(BIN)/python -m benchmarks.honest
	$(BIN)/python -m benchmarks.accuracy --seed 1
	$(BIN)/python -m benchmarks.hidden

families: setup .engines/vllm/.ready
	$(BIN)/python -m benchmarks.families

sglang-families: setup .engines/sglang/.ready
	$(BIN)/python -m benchmarks.sglang_families

triton-sweep: setup .engines/vllm/.ready
	$(BIN)/python -m benchmarks.triton_sweep

llama-cpp-sweep: setup older-llama-cpp
	scripts/build-llama-cpp 6441 6999 7126 7700 7880 8606 8646
	$(BIN)/python -m benchmarks.llama_cpp.sweep

thresholds: setup engines older-vllm older-llama-cpp browser
	$(PYTEST) -p benchmarks.thresholds

bench: setup engines older-llama-cpp browser
	$(BIN)/python -m pip install -q -e ".[peers]"
	$(BIN)/python -m compileall -q workbench
	$(BIN)/python -m benchmarks.waits
	$(BIN)/python -m benchmarks.large
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.triage
	$(BIN)/python -m benchmarks.rollouts
	$(BIN)/python -m benchmarks.llama_cpp.cost
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.explorer
	$(BIN)/python -m benchmarks.keep_dense --ranks

gpu-check: setup .engines/gptqmodel/.ready
	$(BIN)/python -m benchmarks.gpu_check

# Runs the notebooks, and saves them with their outputs.
notebooks: setup engines
	TQDM_DISABLE=1 $(BIN)/jupyter execute --inplace --timeout 1800 notebooks/*.ipynb

clean:
	rm -rf .venv .engines node_modules out dist
