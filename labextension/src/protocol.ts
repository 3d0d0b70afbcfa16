// What this extension shares with thunder_magic/panel/widgets.py and the inspector's front end.

import { type IRenderMime, type IRenderMimeRegistry, MimeModel } from "@jupyterlab/rendermime";

export const PANEL_MIME = "application/vnd.thunder-magic.panel+json";
export const PANEL_PREFIX = "thunder-magic-panel-";
export const LIST_PREFIX = "thunder-magic-list-";
export const WIDGET_MIME = "application/vnd.jupyter.widget-view+json";

/** An inspector asks for something. */
export const ACTION_EVENT = "thunder-magic:action";
/** An inspector has appeared on the page. */
export const SHOWN_EVENT = "thunder-magic:shown";
/** Tells an inspector to unfold. */
export const OPEN_EVENT = "thunder-magic:open";

export interface Action {
  action: "cell" | "side" | "wide";
  cell: string;
  name: string;
}

/** A view of a kernel's widget, from the notebook's own widget manager, if there is one. */
export function widgetView(
  rendermime: IRenderMimeRegistry,
  modelId: string,
): IRenderMime.IRenderer | null {
  if (!rendermime.getFactory(WIDGET_MIME)) return null;
  const renderer = rendermime.createRenderer(WIDGET_MIME);
  renderer.addClass("jp-ThunderMagic-live");
  const data = { [WIDGET_MIME]: { version_major: 2, version_minor: 0, model_id: modelId } };
  void renderer.renderModel(new MimeModel({ data, trusted: true }));
  return renderer;
}
