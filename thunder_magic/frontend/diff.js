// Patience diff. Nearly every line of a trace is unique, so it takes n log n steps where the
// usual algorithm of Myers is quadratic for a pass that rewrites most lines.

/** The longest run of pairs whose second items rise. @param {[number, number][]} pairs */
function rising(pairs) {
  /** @type {number[]} */
  const ends = [];
  const before = pairs.map((pair, index) => {
    let [low, high] = [0, ends.length];
    while (low < high) {
      const middle = (low + high) >> 1;
      if (pairs[ends[middle]][1] < pair[1]) low = middle + 1;
      else high = middle;
    }
    ends[low] = index;
    return low ? ends[low - 1] : -1;
  });
  const run = [];
  for (let at = ends.at(-1) ?? -1; at >= 0; at = before[at]) run.push(pairs[at]);
  return run.reverse();
}

/** The place of each key in a range, or -1 if it repeats. @param {string[]} keys */
function places(keys, from = 0, to = 0) {
  /** @type {Map<string, number>} */
  const found = new Map();
  for (let at = from; at < to; at++) found.set(keys[at], found.has(keys[at]) ? -1 : at);
  return found;
}

/** For each key of `a`, its partner in `b`, or -1. @param {string[]} a @param {string[]} b */
export function match(a, b) {
  const partners = new Int32Array(a.length).fill(-1);
  const ranges = [[0, a.length, 0, b.length]];
  for (let range = ranges.pop(); range; range = ranges.pop()) {
    let [i, iEnd, j, jEnd] = range;
    while (i < iEnd && j < jEnd && a[i] === b[j]) partners[i++] = j++;
    while (i < iEnd && j < jEnd && a[iEnd - 1] === b[jEnd - 1]) partners[--iEnd] = --jEnd;
    if (i === iEnd || j === jEnd) continue;
    const inB = places(b, j, jEnd);
    /** @type {[number, number][]} */
    const unique = [];
    for (const [key, here] of places(a, i, iEnd)) {
      const there = inB.get(key) ?? -1;
      if (here >= 0 && there >= 0) unique.push([here, there]);
    }
    for (const [here, there] of rising(unique)) {
      partners[here] = there;
      ranges.push([i, here, j, there]);
      [i, j] = [here + 1, there + 1];
    }
    if (unique.length) ranges.push([i, iEnd, j, jEnd]);
  }
  return partners;
}

/** The ranges of `text` whose words are not in `other`. @param {string} text @param {string} other */
export function changedWords(text, other) {
  const [ours, theirs] = [text, other].map((line) => line.match(/[\p{L}\d_]+|./gu) ?? []);
  const partners = match(ours, theirs);
  /** @type {[number, number][]} */
  const ranges = [];
  let at = 0;
  ours.forEach((word, index) => {
    if (partners[index] < 0) ranges.push([at, at + word.length]);
    at += word.length;
  });
  return ranges;
}
