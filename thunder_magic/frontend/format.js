// Figures in words, and the executors' colours.

import { h } from "./dom.js";

/** @param {number} number @param {string} noun */
export function count(number, noun, plural = `${noun}s`) {
  return `${number.toLocaleString("en")} ${number === 1 ? noun : plural}`;
}

/** @param {number} amount @param {[string, number][]} units largest first */
function scaled(amount, units) {
  const [unit, size] = units.find(([, size]) => amount >= size) ?? units[units.length - 1];
  const value = amount / size;
  return `${value >= 100 ? Math.round(value) : Number(value.toPrecision(3))} ${unit}`;
}

/** @param {number} seconds */
export function duration(seconds) {
  return scaled(seconds, Object.entries({ s: 1, ms: 1e-3, µs: 1e-6 }));
}

/** @param {number} amount */
export function bytes(amount) {
  return scaled(amount, Object.entries({ GB: 1e9, MB: 1e6, kB: 1e3, B: 1 }));
}

/** It is 0% or 100% only when it is exactly that. @param {number} part @param {number} whole */
export function share(part, whole) {
  const percent = Math.min(Math.max(Math.round((100 * part) / whole), 1), 99);
  return `${part === whole ? 100 : percent}%`;
}

/** @param {number[]} figures */
export function median(figures) {
  const sorted = [...figures].sort((a, b) => a - b);
  return (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2;
}

/** @param {Timing} timing */
export function speedup(timing) {
  return `${(median(timing.eager) / median(timing.compiled)).toFixed(2)}×`;
}

/** @param {Line} line */
export function place(line) {
  return `${line.function}, line ${line.line}`;
}

/** The compiler's sentences put code between backticks. @param {string} text */
export function prose(text) {
  return text.split(/`([^`]+)`/).map((piece, n) => (n % 2 ? h("code", {}, piece) : piece));
}

const COLOURS = new Map([
  ["torch", "#8a94a3"],
  ["llvm", "#2f81f7"],
  ["nvfuser", "#5c9e12"],
  ["triton", "#a05ce6"],
  ["torch_compile", "#e0682b"],
]);
const OTHER_COLOURS = ["#0aa5a0", "#d6479b", "#b08a1e"];

/** A style that sets the colour of an executor. @param {string} executor */
export function tint(executor) {
  const hash = [...executor].reduce((sum, letter) => sum + letter.charCodeAt(0), 0);
  return `--tm-tint: ${COLOURS.get(executor) ?? OTHER_COLOURS[hash % OTHER_COLOURS.length]};`;
}

/** An executor's colour always comes with its name. @param {string} executor @param {Child} more */
export function tag(executor, more = null) {
  return h("span.tag", { style: tint(executor) }, executor, more != null && h("b", {}, more));
}

/** @param {number} fraction */
export function bar(fraction, executor = "llvm") {
  return h(".bar", {}, h("i", { style: `${tint(executor)} width: ${100 * fraction}%` }));
}
