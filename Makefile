PYTHON ?= python3
BIN := .venv/bin
# The pure tests, and one run of the gate on a miniature for each part that needs a model.
QUICK := tests/clips/test_manifests.py tests/decoding/test_decoding.py tests/judge/test_probes.py tests/judge/test_wer.py \
  tests/test_released_formats.py tests/runtimes/test_external.py::test_a_command_for_a_text_model \
  tests/reference/test_adapters.py::test_our_merge_unties_what_pefts_would_spoil

.PHONY: gate quick test slow lint browser

gate: .venv/installed
	$(BIN)/pytest -m equivalence

quick: .venv/installed
	$(BIN)/pytest -q $(QUICK)

test: .venv/installed browser
	$(BIN)/pytest --numprocesses 2 --dist loadfile --durations 20 -m 'not slow and not equivalence'

slow: .venv/installed
	$(BIN)/pytest -m slow

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[granite,voxtral,cluster,faster-whisper,onnx-asr,sherpa-onnx,openvino-genai,dev]'
	@# On all cores, where pip would use one. Some packages hold files that are not for this Python.
	$(BIN)/python -m compileall -qq -j 0 .venv/lib || true
	touch $@

# The report is tested in a real browser: the system's, else Debian's, else Playwright's own.
browser: .venv/installed
	command -v chromium || command -v chromium-browser || command -v google-chrome \
	  || (apt-get update -qq && apt-get install -y -qq chromium) >/dev/null 2>&1 \
	  || $(BIN)/playwright install chromium
