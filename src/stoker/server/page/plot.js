// A small plot of one number over the last minute, from zero to a little above its peak.

import { element } from "./dom.js";

const SECONDS = 60;
const LONGEST_GAP = 5; // in seconds; the line is not drawn across a longer one

/** `floor` is the least height of the scale. Returns the node, and a function that adds a point. */
export function plot(title, floor, format) {
  const peak = element("small");
  const latest = element("b", {}, ["–"]);
  const area = element("path", { class: "area" });
  const line = element("path", { class: "line" });
  const canvas = { viewBox: `0 -10 ${SECONDS} 112`, preserveAspectRatio: "none", "aria-hidden": true };
  const node = element("figure", { class: "plot" }, [
    element("figcaption", {}, [element("span", {}, [title]), peak, latest]),
    element("svg", canvas, [area, line]),
  ]);
  let points = [];

  /** A `value` of null says that nothing is known for this moment. */
  function add(now, value) {
    points = points.filter((point) => now - point.time <= SECONDS + 1);
    if (value !== null) points.push({ time: now, value });
    const highest = Math.max(0, ...points.map((point) => point.value));
    const runs = [];
    points.forEach(({ time, value }, index) => {
      if (!index || time - points[index - 1].time > LONGEST_GAP) runs.push([]);
      runs.at(-1).push([SECONDS - (now - time), 100 * (1 - value / Math.max(highest, floor))]);
    });
    const stroke = (run) => `M${run.join("L")}`;
    line.setAttribute("d", runs.map(stroke).join(""));
    area.setAttribute("d", runs.map((run) => `${stroke(run)}V102H${run[0][0]}Z`).join(""));
    latest.textContent = value === null ? "–" : format(value);
    peak.textContent = highest ? `peak ${format(highest)}` : "";
  }

  return { node, add };
}
