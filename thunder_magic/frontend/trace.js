// Draws a trace or a diff, with unchanged lines and decompositions folded.

import { sameParts, textOf } from "./changes.js";
import { changedWords } from "./diff.js";
import { h, icon } from "./dom.js";
import { count, place, tag } from "./format.js";
import { highlight, LONGEST_LINE } from "./highlight.js";
import { List } from "./list.js";
import { anywhereIn, sameLine, sourceOf, stacksThrough } from "./lookup.js";

/**
 * @typedef {import("./changes.js").Change} Change
 * @typedef {import("./changes.js").Kind} Kind
 * @typedef {{details: Details, row: Row, kind: Kind, depth: number, open: boolean, twin?: Row}} Cell
 * @typedef {{cells: (Cell | undefined)[], line?: undefined, hidden?: undefined}
 *   | {line: Line, cells?: undefined, hidden?: undefined}
 *   | {hidden: [number, number], cells?: undefined, line?: undefined}} Item
 */

const CONTEXT = 2;
const LONG_REMOVAL = 8; // lines. Folding these keeps in sight what has taken their place.
const SIGNS = { same: "", removed: "−", added: "+", annotated: "~" };

export class TraceList {
  query = "";
  /** @type {Map<Row, boolean>} */
  #opened = new Map();
  /** @type {Set<number>} */
  #unfolded = new Set();
  /** @type {Map<Details, boolean[]>} */
  #marks = new Map();
  #cursor = -1;

  /**
   * @param {Context} context @param {Change[]} changes
   * @param {Details} before @param {Details} after @param {boolean} split
   */
  constructor(context, changes, before, after, split) {
    this.context = context;
    this.changes = changes;
    this.before = before;
    this.after = after;
    this.split = split;
    /** @type {List<Item>} */
    this.list = new List("Trace", (item, index) => this.#drawItem(item, index));
    this.refresh();
    const marked = this.#indices((cell) => this.#isMarked(cell.details, cell.row));
    this.list.reveal(marked[0] ?? -1);
  }

  /** Lay the lines out again, after a change to the query, a fold or the chosen line. */
  refresh() {
    const { line } = this.context.choices;
    this.#marks = new Map([this.before, this.after].map((d) => [d, stacksThrough(d, line)]));
    const items = this.#layOut();
    let columns = 0;
    for (const cell of items.flatMap((item) => item.cells ?? [])) {
      if (cell) columns = Math.max(columns, textOf(cell.row).length + 2 * cell.depth);
    }
    const room = this.split ? "50% - 110px" : "100% - 110px";
    this.list.show(items, Math.min(columns, LONGEST_LINE), room);
  }

  /** @param {string} query */
  search(query) {
    this.query = query;
    this.#cursor = -1;
    this.refresh();
  }

  /** Go to the next match, or else marked line, or else change. Says where that is. @param {number} by */
  step(by) {
    let stops = this.#indices((cell) => this.#matches(cell.row));
    if (!this.query) {
      const marked = this.#indices((cell) => this.#isMarked(cell.details, cell.row));
      const lines = marked.length ? marked : this.#indices((cell) => cell.kind !== "same");
      stops = lines.filter((at, n) => !n || lines[n - 1] < at - 2);
    }
    if (!stops.length) return this.query ? "no match" : "";
    const next =
      by > 0
        ? stops.findIndex((at) => at > this.#cursor)
        : stops.findLastIndex((at) => at < this.#cursor);
    const stop = next >= 0 ? next : by > 0 ? 0 : stops.length - 1;
    this.#cursor = stops[stop];
    this.list.reveal(this.#cursor);
    return `${stop + 1} of ${stops.length}`;
  }

  /** @param {(cell: Cell) => boolean} test */
  #indices(test) {
    return this.list.items.flatMap((item, at) => (item.cells?.some((c) => c && test(c)) ? at : []));
  }

  /** @param {Row} row */
  #matches(row) {
    return !!this.query && textOf(row).toLowerCase().includes(this.query);
  }

  /** @param {Details} details @param {Row} row */
  #isMarked(details, row) {
    const marks = this.#marks.get(details) ?? [];
    return !!this.context.choices.line && anywhereIn(details, row, (part) => marks[part[3]]);
  }

  /** Which changes are shown: those near a difference, a match or a mark. */
  #shown() {
    const { changes } = this;
    const shown = new Array(changes.length).fill(changes.every(({ kind }) => kind === "same"));
    /** @param {number} at */
    const showAround = (at) => shown.fill(true, Math.max(at - CONTEXT, 0), at + CONTEXT + 1);
    /** @param {number} at */
    const isGone = (at) => changes[at]?.kind === "removed" && !changes[at].twin;
    for (let at = 0, end = 0; at < changes.length; at = end = Math.max(end, at + 1)) {
      while (isGone(end)) end++;
      if (end - at >= LONG_REMOVAL) [at, end].forEach(showAround);
      else if (changes[at].kind !== "same") {
        for (let each = at; each < Math.max(end, at + 1); each++) showAround(each);
      }
    }
    changes.forEach((change, at) => {
      const details = change.after ? this.after : this.before;
      const row = /** @type {Row} */ (change.after ?? change.before);
      const found = this.query && anywhereIn(details, row, (part) => this.#matches(part));
      if (found || this.#isMarked(details, row)) showAround(at);
      else if (this.#unfolded.has(at)) shown[at] = true;
    });
    return shown;
  }

  /**
   * A row, and its parts if it is open.
   * @param {Details} details @param {Row} row @param {Kind} kind @param {boolean} unfold
   * @param {Row} [twin] @returns {Cell[]}
   */
  #cells(details, row, kind, unfold, twin, depth = 0) {
    const parts = row[4].map((part) => details.rows[part]);
    const found = () => parts.some((part) => anywhereIn(details, part, (p) => this.#matches(p)));
    const open =
      parts.length > 0 && (this.#opened.get(row) ?? (unfold || (!!this.query && found())));
    const inner = open
      ? parts.flatMap((part) => this.#cells(details, part, kind, unfold, undefined, depth + 1))
      : [];
    return [{ details, row, kind, depth, open, twin }, ...inner];
  }

  #layOut() {
    const { changes, before, after } = this;
    const shown = this.#shown();
    /** @type {Item[]} */
    const items = [];
    /** @type {Cell[][]} */
    let sides = [[], []];
    /** @type {Line | null} */
    let source = null;

    /** @param {(Cell | undefined)[]} cells */
    const push = (...cells) => {
      const cell = cells[0] ?? cells[1];
      const line = cell && !cell.depth && sourceOf(cell.details, cell.row[3]);
      if (line && !sameLine(line, source)) items.push({ line });
      source = line || source;
      items.push({ cells });
    };
    const flush = () => {
      const [left, right] = sides;
      if (!this.split) for (const cell of [...left, ...right]) push(cell);
      else for (let n = 0; left[n] || right[n]; n++) push(left[n], right[n]);
      sides = [[], []];
    };

    for (let at = 0; at < changes.length; at++) {
      const { kind, before: old, after: fresh, twin } = changes[at];
      if (old && fresh) flush();
      let end = at;
      while (changes[end]?.kind === kind && !shown[end]) end++;
      if (end - at > 1) {
        flush();
        items.push({ hidden: [at, end] });
        at = end - 1;
        continue;
      }
      const unfold = !!old && !!fresh && kind !== "same" && !sameParts(before, old, after, fresh);
      if (old && (this.split || !fresh)) {
        const cells = this.#cells(before, old, fresh ? "same" : kind, unfold, twin);
        for (const cell of cells) sides[0].push(cell);
      }
      if (fresh)
        for (const cell of this.#cells(after, fresh, kind, unfold, twin)) sides[1].push(cell);
      if (old && fresh) flush();
    }
    flush();
    return items;
  }

  /** @param {Item} item @param {number} index */
  #drawItem({ cells, line, hidden }, index) {
    if (line) {
      const attributes = {
        class: sameLine(line, this.context.choices.line) && "marked",
        title: "Mark this line's operations",
        onclick: () => this.context.choose(line),
      };
      return h(".row.origin", attributes, `# ${place(line)}: ${line.text}`);
    }
    if (hidden) {
      const onclick = () => {
        for (let at = hidden[0]; at < hidden[1]; at++) this.#unfolded.add(at);
        this.refresh();
      };
      const { kind } = this.changes[hidden[0]];
      const noun = kind === "same" ? "unchanged line" : "more removed line";
      const text = `⋯ ${count(hidden[1] - hidden[0], noun)}`;
      return h("button.row.fold", { onclick, class: kind }, text);
    }
    const drawn = cells.map((cell) => (cell ? this.#drawCell(cell) : h(".cell.blank")));
    return h(".row", { class: index === this.#cursor && "cursor" }, drawn);
  }

  /** @param {Cell} cell */
  #drawCell({ details, row, kind, depth, open, twin }) {
    const [, , executor, , parts] = row;
    /** @param {Row} row */
    const shown = (row) => "  ".repeat(depth) + textOf(row).replace(/^ {4}/, "  ");
    const changed = twin ? changedWords(shown(row), shown(twin)) : [];
    const onclick = () => {
      this.#opened.set(row, !open);
      this.refresh();
    };
    const title = `${open ? "Fold" : "Unfold"} its ${count(parts.length, "part")}`;
    return h(
      ".cell",
      { class: `${kind}${depth ? " part" : ""}${this.#isMarked(details, row) ? " marked" : ""}` },
      h("span.sign", {}, depth ? "" : SIGNS[kind]),
      parts.length
        ? h("button.twisty", { onclick, title, "aria-expanded": open }, icon("chevron"))
        : h("span.twisty"),
      h("span.code", {}, h("span", {}, highlight(shown(row), { query: this.query, changed }))),
      executor && !depth && h("span.tags", {}, tag(executor)),
    );
  }
}
