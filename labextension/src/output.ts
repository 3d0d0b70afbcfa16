import type { NotebookPanel } from "@jupyterlab/notebook";
import { type IRenderMime, MimeModel } from "@jupyterlab/rendermime";
import { Panel } from "@lumino/widgets";
import { LiveModels } from "./models";
import { PANEL_MIME, widgetView } from "./protocol";

/**
 * The panel under a cell: the live widget while the kernel has it, and otherwise the HTML saved
 * beside it, where JupyterLab's own renderer would only say "model not found".
 */
class PanelOutput extends Panel implements IRenderMime.IRenderer {
  private output: IRenderMime.IMimeModel | null = null;
  private shown = "";

  constructor(private notebook: NotebookPanel) {
    super();
    this.addClass("jp-ThunderMagic-output");
    LiveModels.of(notebook).changed.connect(this.draw, this);
  }

  async renderModel(output: IRenderMime.IMimeModel): Promise<void> {
    this.output = output;
    this.draw();
  }

  private draw(): void {
    if (!this.output) return;
    const { rendermime } = this.notebook.content;
    const id = String((this.output.data[PANEL_MIME] as { model_id?: string })?.model_id);
    const html = String(this.output.data["text/html"] ?? "");
    const live = LiveModels.of(this.notebook).has(id);
    if (this.shown === (live ? id : html)) return;
    this.shown = live ? id : html;

    for (const widget of [...this.widgets]) widget.dispose();
    let view = live ? widgetView(rendermime, id) : null;
    if (!view) {
      view = rendermime.createRenderer("text/html");
      view.addClass("jp-mod-saved");
      void view.renderModel(new MimeModel({ data: { "text/html": html }, trusted: true }));
    }
    this.addWidget(view);
  }
}

/** Its rank puts it ahead of the widget renderer. Untrusted notebooks get the sanitized HTML. */
export function addPanelRenderer(notebook: NotebookPanel): void {
  LiveModels.of(notebook);
  const createRenderer = () => new PanelOutput(notebook);
  notebook.content.rendermime.addFactory(
    { safe: false, mimeTypes: [PANEL_MIME], createRenderer },
    -20,
  );
}
