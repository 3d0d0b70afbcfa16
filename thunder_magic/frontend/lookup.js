// Questions about a compilation that several views ask.

import { segments } from "./dom.js";

/** @param {{file: string, line: number} | null} a @param {{file: string, line: number} | null} b */
export function sameLine(a, b) {
  return !!a && !!b && a.line === b.line && a.file === b.file;
}

/** The line that made an operation. @param {Details} details @param {number} stack */
export function sourceOf(details, stack) {
  return details.lines[details.stacks[stack].at(-1) ?? -1] ?? null;
}

/** For each stack, whether it runs through a line. @param {Details} details @param {Line | null} line */
export function stacksThrough(details, line) {
  const index = details.lines.findIndex((other) => sameLine(other, line));
  return details.stacks.map((stack) => stack.includes(index));
}

/** Whether a row or one of its parts passes a test. @param {Details} details @param {Row} row
 * @param {(row: Row) => boolean} test @returns {boolean} */
export function anywhereIn(details, row, test) {
  return test(row) || row[4].some((part) => anywhereIn(details, details.rows[part], test));
}

/** The chosen phase if it is among these, and the control that changes it.
 * @param {Context} context @param {Partial<Record<Phase, unknown>>} available */
export function phaseOf({ choices, go }, available) {
  const phases = /** @type {Phase[]} */ (Object.keys(available));
  const phase = phases.includes(choices.phase) ? choices.phase : phases[0];
  /** @type {[Phase, string][]} */
  const options = phases.map((name) => [name, name[0].toUpperCase() + name.slice(1)]);
  const control =
    phases.length > 1 &&
    segments("Phase", options, phase, (name) => go({ phase: name, pass: null, kernel: null }));
  return { phase, control };
}

/** For each kernel, the names of its operations. @param {Details | null} details @param {Phase} phase */
export function kernelContents(details, phase) {
  /** @type {Map<string, Set<string>>} */
  const names = new Map();
  for (const { kernel, op } of details?.claims.filter((claim) => claim.phase === phase) ?? []) {
    if (kernel) names.set(kernel, (names.get(kernel) ?? new Set()).add(op));
  }
  return new Map([...names].map(([kernel, ops]) => [kernel, [...ops].join(" ")]));
}
