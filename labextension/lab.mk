# JupyterLab and the front end. The Makefile at the root includes this file.
.PHONY: lab labextension check-frontend test-browser screenshot update-notebooks

NODE_MODULES := labextension/node_modules/.package-lock.json

lab: $(READY)
	$(VENV)/bin/jupyter lab notebooks/quickstart.ipynb

$(NODE_MODULES): labextension/package-lock.json
	cd labextension && npm ci

# Installing again rebuilds the side panel if its sources have changed.
labextension: $(READY) $(NODE_MODULES)
	$(PYTHON) -m pip install --quiet --no-deps --editable .

check-frontend: $(NODE_MODULES)
	cd labextension && npm run check
	! grep '"resolved"' labextension/package-lock.json

test-browser: labextension
	$(PYTHON) -m pytest tests/browser

screenshot: labextension
	$(PYTHON) tests/browser/screenshot.py docs/images/inspector.png

# Saved widget state would make nbconvert's pages load scripts from the network.
update-notebooks: $(READY)
	$(VENV)/bin/jupyter nbconvert --to notebook --execute --inplace notebooks/*.ipynb \
		--ExecutePreprocessor.store_widget_state=False --ExecutePreprocessor.record_timing=False
