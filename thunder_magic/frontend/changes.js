// The difference between two traces, as data.

import { match } from "./diff.js";

/**
 * @typedef {{details: Details, pass: Pass}} Side
 * @typedef {"same" | "removed" | "added" | "annotated"} Kind
 *   An annotated line has the same text, with another executor or another decomposition.
 * @typedef {{kind: Kind, before?: Row, after?: Row, twin?: Row}} Change
 *   `twin` is the line on the other side that defines the same names.
 */

/** The text of a row, with its types. @param {Row} row */
export function textOf([text, remark]) {
  return remark ? `${text}  # ${remark}` : text;
}

/** @param {Details} a @param {Row} x @param {Details} b @param {Row} y @returns {boolean} */
export function sameParts(a, x, b, y) {
  if (x[4].length !== y[4].length) return false;
  return x[4].every((part, index) => {
    const [ours, theirs] = [a.rows[part], b.rows[y[4][index]]];
    return ours === theirs || (textOf(ours) === textOf(theirs) && sameParts(a, ours, b, theirs));
  });
}

/** @param {Row} row */
const targetOf = ([text]) => text.split(" = ", 1)[0].replace(/^\s*return .*/, "return");

/** @param {Row[]} removed @param {Row[]} added @returns {Change[]} */
function block(removed, added) {
  const [old, fresh] = [removed, added].map((rows) => new Map(rows.map((r) => [targetOf(r), r])));
  /** @type {Change[]} */
  const changes = [];
  for (const row of removed) {
    changes.push({ kind: "removed", before: row, twin: fresh.get(targetOf(row)) });
  }
  for (const row of added) {
    changes.push({ kind: "added", after: row, twin: old.get(targetOf(row)) });
  }
  return changes;
}

/** @param {Side} from @param {Side} to @returns {Change[]} */
export function changesBetween(from, to) {
  const [old, fresh] = [from, to].map(({ details, pass }) => pass.rows.map((n) => details.rows[n]));
  const partners = match(old.map(textOf), fresh.map(textOf));
  /** @type {Change[]} */
  const changes = [];
  let [i, j] = [0, 0];
  for (let at = 0; at <= old.length; at++) {
    const partner = at < old.length ? partners[at] : fresh.length;
    if (partner < 0) continue;
    if (i < at || j < partner) {
      for (const change of block(old.slice(i, at), fresh.slice(j, partner))) changes.push(change);
    }
    [i, j] = [at + 1, partner + 1];
    if (at === old.length) break;
    const [before, after] = [old[at], fresh[partner]];
    const same =
      before === after ||
      (before[2] === after[2] && sameParts(from.details, before, to.details, after));
    changes.push({ kind: same ? "same" : "annotated", before, after });
  }
  return changes;
}

/** @typedef {Record<Kind, number>} Totals */

/** @param {Change[]} changes */
export function totalsOf(changes) {
  const totals = { same: 0, removed: 0, added: 0, annotated: 0 };
  for (const change of changes) totals[change.kind]++;
  return totals;
}

/** @type {WeakMap<Pass[], Totals[]>} */
const known = new WeakMap();

/** What each pass changed. @param {Details} details @param {Pass[]} passes */
export function totalsByPass(details, passes) {
  const totals =
    known.get(passes) ??
    passes.map((pass, index) => {
      const previous = passes[Math.max(index - 1, 0)];
      return totalsOf(changesBetween({ details, pass: previous }, { details, pass }));
    });
  known.set(passes, totals);
  return totals;
}
