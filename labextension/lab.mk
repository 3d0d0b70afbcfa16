# JupyterLab and the front end. The Makefile at the root includes this file.
.PHONY: lab labextension check-frontend test-browser test-wheel test-install screenshot \
	time-inspector update-notebooks

NODE_MODULES := labextension/node_modules/.package-lock.json

# The notebooks link to docs/, so the server's root is the checkout.
lab: $(READY)
	$(VENV)/bin/jupyter lab --ServerApp.root_dir="$(CURDIR)" notebooks/quickstart.ipynb

$(NODE_MODULES): labextension/package-lock.json
	cd labextension && npm ci

# Installing again rebuilds the side panel if its sources have changed.
labextension: $(READY) $(NODE_MODULES)
	$(PYTHON) -m pip install --quiet --no-deps --editable .

check-frontend: $(NODE_MODULES)
	cd labextension && npm run check
	! grep '"resolved"' labextension/package-lock.json
	cmp thunder_magic/frontend/vendor/dagre.js \
		labextension/node_modules/@dagrejs/dagre/dist/dagre.esm.js

# Plain pytest skips the browser tests where Chromium is missing. These targets fail instead.
test-browser test-wheel test-install: export THUNDER_MAGIC_NEED_BROWSER = 1

test-browser: labextension
	$(PYTHON) -m pytest tests/browser

test-wheel: labextension
	$(PYTHON) -m pytest tests/browser/check_install.py -k wheel

test-install: labextension
	$(PYTHON) -m pytest tests/browser/check_install.py

screenshot: labextension
	cd tests && $(abspath $(PYTHON)) -m browser.screenshot ../docs/images/inspector.png

time-inspector: $(READY)
	cd tests && $(abspath $(PYTHON)) -m browser.opening_time

# Saved widget state would make nbconvert's pages load scripts from the network.
update-notebooks: $(READY)
	$(VENV)/bin/jupyter nbconvert --to notebook --execute --inplace notebooks/*.ipynb \
		--ExecutePreprocessor.store_widget_state=False --ExecutePreprocessor.record_timing=False
