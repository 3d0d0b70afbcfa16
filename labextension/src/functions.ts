import type { INotebookTracker, NotebookPanel } from "@jupyterlab/notebook";
import { Panel, Widget } from "@lumino/widgets";
import { LiveModels } from "./models";
import { OPEN_EVENT, SHOWN_EVENT, widgetView } from "./protocol";

const EXAMPLE = "%%thunder\ndef f(x):\n    return x.sin() * x\n\nf(torch.randn(1000))";

function element(tag: string, ...children: (Node | string)[]): HTMLElement {
  const node = document.createElement(tag);
  node.append(...children);
  return node;
}

function advice(notebook: NotebookPanel | null): HTMLElement[] {
  if (!notebook) {
    return [element("h3", "No notebook"), element("p", "Open one to see its jitted functions.")];
  }
  if (!LiveModels.of(notebook).known) {
    const text = "Its jitted functions appear as soon as it answers.";
    return [element("h3", "Waiting for the kernel"), element("p", text)];
  }
  return [
    element("h3", "Nothing is jitted yet"),
    element("p", "Load the magic:"),
    element("pre", "import torch\n%load_ext thunder_magic"),
    element("p", "Then start a cell with it:"),
    element("pre", EXAMPLE),
    element("p", "For a model that you have already, run ", element("code", "%thunder model"), "."),
  ];
}

/** The jitted functions of the active notebook. The kernel's widget does the showing. */
export class FunctionList extends Panel {
  notebook: NotebookPanel | null = null;
  private heading = new Widget({ node: element("h2") });
  private empty = new Widget();
  private view: Widget | null = null;
  private shown: string | null = null;
  private wanted: string | null = null;

  constructor(private notebooks: INotebookTracker) {
    super();
    this.addClass("jp-ThunderMagic");
    this.empty.addClass("jp-ThunderMagic-empty");
    this.addWidget(this.heading);
    this.addWidget(this.empty);
    this.node.addEventListener(SHOWN_EVENT, () => this.openWanted());
    notebooks.currentChanged.connect(this.follow, this);
    this.follow();
  }

  /** Unfold a function as soon as it is shown. Without a name, the first one. */
  open(name = ""): void {
    this.wanted = name;
    this.openWanted();
  }

  protected onAfterAttach(): void {
    this.draw();
  }

  protected onAfterShow(): void {
    this.draw();
  }

  private openWanted(): void {
    if (this.wanted === null) return;
    const inspectors = Array.from(this.node.querySelectorAll<HTMLElement>(".tm-inspector"));
    const inspector = inspectors.find((n) => !this.wanted || n.dataset.function === this.wanted);
    if (!inspector) return;
    this.wanted = null;
    inspector.dispatchEvent(new CustomEvent(OPEN_EVENT));
    inspector.scrollIntoView({ block: "nearest" });
  }

  private follow(): void {
    if (this.notebook) {
      LiveModels.of(this.notebook).changed.disconnect(this.draw, this);
      this.notebook.title.changed.disconnect(this.draw, this);
    }
    this.notebook = this.notebooks.currentWidget;
    if (this.notebook) {
      LiveModels.of(this.notebook).changed.connect(this.draw, this);
      this.notebook.title.changed.connect(this.draw, this);
    }
    this.dropView();
    this.draw();
  }

  private dropView(): void {
    this.view?.dispose();
    this.view = this.shown = null;
  }

  private draw(): void {
    const { notebook } = this;
    this.heading.node.replaceChildren("Thunder", element("span", notebook?.title.label ?? ""));
    this.empty.node.replaceChildren(...advice(notebook));
    const id = notebook && LiveModels.of(notebook).list;
    if (id !== this.shown) this.dropView();
    if (!notebook || !id || this.view || !this.isVisible) return;
    this.view = widgetView(notebook.content.rendermime, id);
    this.shown = id;
    if (this.view) this.addWidget(this.view);
  }
}
