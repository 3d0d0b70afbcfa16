// The results of bench and verify.

import { fill, h, icon } from "./dom.js";
import { bar, bytes, count, duration, median, prose, share, speedup, tag } from "./format.js";
import { List } from "./list.js";
import { phaseOf, sameLine } from "./lookup.js";

/** @param {string} what @param {string} command */
function invitation(what, command) {
  return h(
    "p.dim",
    {},
    `To ${what}, run `,
    h("code", {}, `%thunder ${command} f(x)`),
    ", or add ",
    h("code", {}, `--${command}`),
    " to the cell's header.",
  );
}

/** Medians, with the range of the rounds. @param {Timing} timing @param {string} executor */
function drawChart({ eager, compiled }, executor) {
  const most = Math.max(...eager, ...compiled);
  /** @param {string} name @param {number[]} rounds @param {string} colour */
  const row = (name, rounds, colour) => {
    const [low, high] = [Math.min(...rounds), Math.max(...rounds)];
    const drawn = bar(median(rounds) / most, colour);
    const style = `left: ${(100 * low) / most}%; width: ${(100 * (high - low)) / most}%`;
    drawn.append(h("span.whisker", { style }));
    drawn.title = `${duration(low)} to ${duration(high)} in ${count(rounds.length, "round")}`;
    return [h("span", {}, name), drawn, h("b.figure", {}, duration(median(rounds)))];
  };
  return h(".times.chart", {}, row("eager", eager, "torch"), row("compiled", compiled, executor));
}

/** @param {Context} context @param {Step[]} all */
function stepTable(context, all) {
  const { choices, choose } = context;
  const { phase, control } = phaseOf(context, Object.fromEntries(all.map((s) => [s.phase, true])));
  const steps = all.filter((step) => step.phase === phase);
  const total = steps.reduce((sum, step) => sum + step.seconds, 0);
  const slowest = [...steps].sort((a, b) => b.seconds - a.seconds);
  /** @param {Step} step */
  const isMarked = (step) => step.lines.some((line) => sameLine(line, choices.line));
  /** @type {List<Step>} */
  const list = new List("Time and bytes by kernel", (step) => {
    const [line] = step.lines;
    return h(
      ".row.step",
      {
        class: isMarked(step) && "marked",
        title: line?.text,
        onclick: line && (() => choose(line)),
      },
      h("span", { title: step.contents }, step.name, " ", h("span.dim", {}, step.contents)),
      h("span", {}, tag(step.executor)),
      h("span.dim.extra", {}, line && `${line.line}: ${line.text}`),
      bar(step.seconds / slowest[0].seconds, step.executor),
      h("span.figure", {}, duration(step.seconds)),
      h("span.figure.extra", {}, share(step.seconds, total)),
      h("span.figure", {}, bytes(step.bytes)),
      h("span.figure.extra", {}, step.bytes ? `${bytes(step.bytes / step.seconds)}/s` : ""),
    );
  });
  list.show(slowest);
  list.reveal(slowest.findIndex(isMarked));
  const head = h(
    ".row.step.head",
    {},
    h("span", {}, "Kernel or call"),
    h("span", {}, "Executor"),
    h("span.extra", {}, "Source"),
    h("span.bar"),
    h("span.figure", {}, "Time"),
    h("span.figure.extra", {}, "Share"),
    h("span.figure", { title: "The size of its inputs and results" }, "Bytes"),
    h("span.figure.extra", {}, "Rate"),
  );
  return { list, node: h(".steps", {}, control && h(".toolbar", {}, control), head, list.node) };
}

/** @param {Verdict} verdict */
function drawVerdict({ call, comparisons, culprit, note }) {
  const wrong = comparisons.filter((comparison) => !comparison.agrees);
  const rows = [...wrong, ...comparisons.filter((comparison) => comparison.agrees)].map((row) =>
    h(
      ".comparison",
      { class: row.agrees ? "good" : "bad" },
      icon(row.agrees ? "check" : "close"),
      h("code", {}, row.subject),
      h("span.dim", {}, row.finding),
    ),
  );
  const title = wrong.length ? "differs from eager" : "agrees with eager";
  const tally = count(comparisons.length, "comparison");
  return [
    h(
      "h4",
      {},
      h("code", {}, call),
      " ",
      h("span", { class: wrong.length ? "bad" : "good" }, title),
    ),
    culprit && h(".notice.error", {}, icon("warning"), h("div", {}, prose(culprit))),
    note && h("p.dim", {}, prose(note)),
    h(
      "details",
      { open: wrong.length > 0 || rows.length <= 4 },
      h("summary", {}, wrong.length ? `${wrong.length} of ${tally}` : tally),
      h(".scrolls", {}, rows),
    ),
  ];
}

/** @param {Context} context @returns {View} */
export function measureView(context) {
  const { timing, verdict, shares } = context.summary;
  const executor = shares.find(([name]) => name !== "torch")?.[0] ?? "llvm";
  const table = timing?.steps.length ? stepTable(context, timing.steps) : null;
  const speed = h("section", {}, invitation("time a call beside eager", "bench"));
  if (timing) {
    fill(
      speed,
      h("h4", {}, h("code", {}, timing.call), ` runs at ${speedup(timing)} eager's speed`),
      drawChart(timing, executor),
      timing.note && h("p.dim", {}, prose(timing.note)),
    );
  }
  const agreement = verdict ? drawVerdict(verdict) : invitation("compare it with eager", "verify");
  return {
    node: h(".measure", {}, speed, table?.node, h("section", {}, agreement)),
    mark: () => table?.list.redraw(),
  };
}
