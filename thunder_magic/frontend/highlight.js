// Colours one line of code. Traces are so regular that a few patterns are enough.

import { h } from "./dom.js";

const PYTHON_WORDS = `and as assert async await break class continue def del elif else except
  finally for from global if import in is lambda nonlocal not or pass raise return try while with
  yield True False None`;
const LLVM_WORDS = `define declare ret br phi call tail load store getelementptr select icmp fcmp
  fadd fsub fmul fdiv add sub mul shufflevector insertelement extractelement bitcast label`;
const NUMBER = /\b(?:0x[\da-fA-F]+|\d+\.?\d*(?:e[-+]?\d+)?)\b/;
const STRING = /"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'/;
const CALL = /[\p{L}_][\p{L}\d_]*(?=\()/u;
const KINDS = ["comment", "string", "keyword", "call", "number"];

/** @param {RegExp} comment @param {string} words */
function grammar(comment, words) {
  const keyword = `(?<![\\w.%@])(?:${words.split(/\s+/).join("|")})\\b`;
  const patterns = [comment.source, STRING.source, keyword, CALL.source, NUMBER.source];
  return new RegExp(patterns.map((pattern) => `(${pattern})`).join("|"), "gu");
}

const PYTHON = grammar(/#.*/, PYTHON_WORDS);
const LLVM = grammar(/;.*/, LLVM_WORDS);

/** A call with a thousand arguments is cut here. */
export const LONGEST_LINE = 2000;

/**
 * @param {string} whole
 * @param {{language?: string, query?: string, changed?: [number, number][]}} marks
 *   `changed` holds the ranges that differ from the other side of a diff.
 * @returns {Child[]}
 */
export function highlight(whole, { language = "python", query = "", changed = [] } = {}) {
  const text = whole.length > LONGEST_LINE ? `${whole.slice(0, LONGEST_LINE)}…` : whole;
  // A kernel's listing starts with its loops as Python, in lines that LLVM takes for comments.
  const isLlvm = language === "llvm" && !/^; +(for |\w+[:[])/.test(text);
  const styles = new Array(text.length).fill("");
  /** @param {number} from @param {number} to @param {string} name */
  const paint = (from, to, name) => {
    for (let at = from; at < Math.min(to, text.length); at++) styles[at] += ` ${name}`;
  };
  for (const match of text.matchAll(isLlvm ? LLVM : PYTHON)) {
    const kind = KINDS[match.slice(1).findIndex((group) => group !== undefined)];
    paint(match.index, match.index + match[0].length, kind);
  }
  for (const [from, to] of changed) paint(from, to, "changed");
  const lower = text.toLowerCase();
  for (let at = query ? lower.indexOf(query) : -1; at >= 0; at = lower.indexOf(query, at + 1)) {
    paint(at, at + query.length, "found");
  }
  const spans = [];
  for (let from = 0, to = 1; from < text.length; to++) {
    if (styles[to] === styles[from]) continue;
    const piece = text.slice(from, to);
    spans.push(styles[from] ? h("span", { class: styles[from].trim() }, piece) : piece);
    from = to;
  }
  return spans;
}
