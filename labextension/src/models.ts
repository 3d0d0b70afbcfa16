import type { ISessionContext } from "@jupyterlab/apputils";
import type { NotebookPanel } from "@jupyterlab/notebook";
import { type Kernel, KernelMessage } from "@jupyterlab/services";
import { Signal } from "@lumino/signaling";
import { LIST_PREFIX, PANEL_PREFIX } from "./protocol";

const isOurs = (id: string) => id.startsWith(PANEL_PREFIX) || id.startsWith(LIST_PREFIX);

/** Knows which of our widgets live in a notebook's kernel. */
export class LiveModels {
  readonly changed = new Signal<this, void>(this);
  /** False while a kernel, which may be busy, has yet to say what it has. */
  known = true;
  private ids = new Set<string>();
  private epoch = 0;

  private static all = new WeakMap<NotebookPanel, LiveModels>();

  static of(notebook: NotebookPanel): LiveModels {
    const models = LiveModels.all.get(notebook) ?? new LiveModels(notebook);
    LiveModels.all.set(notebook, models);
    return models;
  }

  private constructor(notebook: NotebookPanel) {
    const session = notebook.sessionContext;
    session.iopubMessage.connect(this.onMessage, this);
    session.statusChanged.connect(this.onStatus, this);
    session.kernelChanged.connect(this.onKernel, this);
    notebook.disposed.connect(() => Signal.clearData(this));
    this.onKernel(session);
  }

  has(id: string): boolean {
    return this.ids.has(id);
  }

  /** The widget that lists all of the kernel's functions. */
  get list(): string | null {
    return [...this.ids].filter((id) => id.startsWith(LIST_PREFIX)).pop() ?? null;
  }

  private onMessage(_: ISessionContext, message: KernelMessage.IMessage): void {
    if (KernelMessage.isCommOpenMsg(message) && isOurs(message.content.comm_id)) {
      this.ids.add(message.content.comm_id);
      // The widget manager hears of it after we do.
      setTimeout(() => this.changed.emit());
    } else if (KernelMessage.isCommCloseMsg(message) && this.ids.delete(message.content.comm_id)) {
      this.changed.emit();
    }
  }

  // A crash shows only in the status.
  private onStatus(_: ISessionContext, status: Kernel.Status): void {
    if (status === "restarting" || status === "autorestarting" || status === "dead") this.reset();
  }

  private onKernel(session: ISessionContext): void {
    const kernel = session.session?.kernel;
    this.reset(!kernel);
    if (kernel) void this.ask(kernel, this.epoch);
  }

  private reset(known = true): void {
    this.epoch++;
    this.ids.clear();
    this.known = known;
    this.changed.emit();
  }

  private async ask(kernel: Kernel.IKernelConnection, epoch: number): Promise<void> {
    const reply = await kernel.requestCommInfo({ target_name: "jupyter.widget" }).catch(() => null);
    if (epoch !== this.epoch) return;
    if (reply?.content.status === "ok") {
      for (const id of Object.keys(reply.content.comms).filter(isOurs)) this.ids.add(id);
    }
    this.known = true;
    this.changed.emit();
  }
}
