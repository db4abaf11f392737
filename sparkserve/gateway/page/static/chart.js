// A small chart of one figure over the last minutes for which the page has been open.

import { make, setText } from "./dom.js";
import { duration, join } from "./format.js";

const LONGEST_SECONDS = 600;
const makeShape = tag => document.createElementNS("http://www.w3.org/2000/svg", tag);

/** Draw a chart in the panel, and return a function that adds a value. `top` fixes the height of its scale. */
export function makeChart(panel, write) {
  const [figure, caption] = [make("p", "figure"), make("p", "dim small")];
  const [svg, area, line] = ["svg", "polygon", "polyline"].map(makeShape);
  const attributes = { class: "chart", viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": true };
  for (const [name, value] of Object.entries(attributes)) svg.setAttribute(name, value);
  svg.append(area, line);
  panel.append(figure, svg, caption);
  let samples = [];

  return (value, top) => {
    const now = Date.now() / 1000;
    samples = [...samples.filter(each => now - each.at < LONGEST_SECONDS), { at: now, value }];
    const span = Math.max(now - samples[0].at, 1);
    const peak = Math.max(...samples.map(each => each.value));
    const height = Math.max(top ?? 0, peak) || 1;
    const points = samples.map(each => [100 - (100 * (now - each.at)) / span, 100 - (100 * each.value) / height]);
    line.setAttribute("points", points.join(" "));
    area.setAttribute("points", `${points[0][0]},100 ${points.join(" ")} 100,100`);
    setText(figure, write(value));
    setText(caption, join(`Last ${duration(Math.round(span))}`, `peak ${write(peak)}`));
  };
}
