"""The widgets. They carry reports to the browser, which does the rest without the kernel."""

import uuid
from collections.abc import Callable, Sequence
from typing import Any

import anywidget
import ipywidgets
import traitlets
from IPython.display import display

from thunder_magic.report import assets, static, text
from thunder_magic.report.model import VERSION
from thunder_magic.report.reporter import Report

WIDGET_MIME = "application/vnd.jupyter.widget-view+json"

# labextension/src/protocol.ts has the same three.
PANEL_MIME = "application/vnd.thunder-magic.panel+json"
PANEL_PREFIX = "thunder-magic-panel-"
LIST_PREFIX = "thunder-magic-list-"

# anywidget drops a widget's updates if it takes two seconds to initialize, so only views wait.
_WIDGET = """
export default () => {
  const widget = frontend.then((loaded) => loaded.widget());
  return { render: async (host) => (await widget)(host) };
};
"""


class Inspector(anywidget.AnyWidget):
    """One function. The same widget is shown under cells and in the side panel."""

    _esm = assets.script() + _WIDGET
    _css = assets.style()

    summary = traitlets.Dict().tag(sync=True, echo_update=False)
    # JSON texts by the number of the compilation. The browser parses one when it is opened.
    details = traitlets.Dict().tag(sync=True, echo_update=False)
    status = traitlets.Unicode().tag(sync=True)
    cell = traitlets.Unicode().tag(sync=True)

    def __init__(self, report: Report, describe: Callable[[int], None] | None = None) -> None:
        """`describe` is called with the number of a compilation that the user asks to see."""
        super().__init__(summary=report.summary)
        self.report = report
        self._describe = describe
        self.on_msg(Inspector._answer)
        self.show(report)

    def show(self, report: Report) -> None:
        self.report = report
        with self.hold_sync():
            if self.details.keys() != set(map(str, report.details)):
                self.details = {
                    str(number): self.details.get(str(number)) or assets.embeddable(details)
                    for number, details in report.details.items()
                }
            self.summary = dict(report.summary)

    def _answer(self, message: Any, buffers: Any) -> None:
        if self._describe and isinstance(message, dict) and type(message.get("describe")) is int:
            self._describe(message["describe"])

    def close(self) -> None:
        if self.comm is not None:
            self.layout.close()
        super().close()


class Stack(ipywidgets.VBox):
    """Inspectors below one another, under an id by which the JupyterLab extension knows them."""

    def __init__(self, prefix: str, inspectors: Sequence[Inspector] = ()) -> None:
        # As a class, the id lets an inspector find what was open in an earlier view of this stack.
        own = prefix + uuid.uuid4().hex
        super().__init__(inspectors, model_id=own, _dom_classes=("tm-functions", own))

    def view(self) -> dict[str, Any]:
        return {WIDGET_MIME: {"version_major": 2, "version_minor": 0, "model_id": self.model_id}}

    def metadata(self) -> dict[str, Any]:
        """Returns an output's metadata for anywidgets: in Colab, the widget manager's address.

        Colab adds it by itself only in the thread that made the first anywidget.
        """
        return next((inspector._repr_mimebundle_()[1] for inspector in self.children), {})

    def close(self) -> None:
        if self.comm is not None:
            self.layout.close()
        super().close()


class Panel:
    """The output under a cell: live inspectors, and what stands for them without a kernel."""

    def __init__(self, inspectors: Sequence[Inspector], measured: str = "") -> None:
        self.stack = Stack(PANEL_PREFIX, inspectors)
        if measured:
            self.stack.add_class("tm-measured")  # The inspector then opens at that view.
        self._shown = self._reports()
        # The text stays as it was at the end of the cell, because nbval ignores later updates.
        self._text = measured or text.brief(self._shown)
        self._handle = display(
            self._bundle(), metadata=self.stack.metadata(), raw=True, display_id=True
        )

    def update(self) -> None:
        """Bring the saved form up to date."""
        reports = self._reports()
        if [r.summary for r in reports] != [r.summary for r in self._shown]:
            self._shown = reports
            self._handle.update(self._bundle(), metadata=self.stack.metadata(), raw=True)

    def _reports(self) -> list[Report]:
        return [inspector.report for inspector in self.stack.children]

    def _bundle(self) -> dict[str, Any]:
        return {
            "text/plain": self._text,
            "text/html": static.html(self._shown),
            PANEL_MIME: {"version": VERSION, "model_id": self.stack.model_id},
            **self.stack.view(),
        }
