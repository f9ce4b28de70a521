// A chart of lines over time. Its legend shows the newest values, or those under the pointer.

import { fill, h, svg } from "./dom.js";
import { clock } from "./format.js";

const HEIGHT = 150;
const MARGIN = { top: 8, right: 6, bottom: 22, left: 56 };
const SHORTEST_MILLISECONDS = 60_000;
const GRID_LINES = [0, 0.5, 1];

/** A round number, in steps of `base` for each unit, that is no less than `value` and halves well. */
function roundUp(value, base) {
  const unit = base ** Math.floor(Math.log(value) / Math.log(base));
  const power = unit * 10 ** Math.floor(Math.log10(value / unit));
  return power * [1, 2, 3, 4, 6, 8, 10].find((step) => step * power >= value * 0.999);
}

/** The stretches of `points` in which `key` has a value. */
function runs(points, key) {
  const all = [[]];
  for (const point of points) {
    if (point[key] == null) all.push([]);
    else all.at(-1).push(point);
  }
  return all.filter((run) => run.length > 0);
}

export class Chart {
  #points = [];
  #pointer = null;

  /** `series` maps keys of the points to their names. The scale reaches at least `least`. */
  constructor({ title, unit, series, format, least, base = 1000 }) {
    Object.assign(this, { series: Object.entries(series), format, least, base });
    this.legend = h("dl.legend");
    this.plot = svg("svg", {
      height: HEIGHT,
      role: "img",
      "aria-label": `${title} over the last minutes`,
      onpointermove: (event) => this.#point(event.clientX - this.plot.getBoundingClientRect().left),
      onpointerleave: () => this.#point(null),
    });
    const head = h("h2", {}, title, h("small", {}, unit));
    this.element = h("section.card.chart", { "aria-label": title }, head, this.plot, this.legend);
  }

  #point(x) {
    this.#pointer = x;
    this.draw(this.#points);
  }

  /** `absence` says why there is nothing to draw, if so. */
  draw(points, absence = this.absence) {
    [this.#points, this.absence] = [points, absence];
    const width = this.plot.getBoundingClientRect().width;
    if (absence || points.length === 0) {
      fill(this.legend);
      const middle = { x: width / 2, y: HEIGHT / 2, "text-anchor": "middle", class: "absence" };
      return fill(this.plot, svg("text", middle, absence || "Measuring…"));
    }
    const scale = this.#scale(points, width);
    const distance = (point) => Math.abs(scale.x(point.time) - (this.#pointer ?? width));
    const shown = points.reduce((best, point) => (distance(point) < distance(best) ? point : best));
    const lines = this.series.map(([key], index) => this.#lines(scale, key, index));
    const at = scale.x(shown.time);
    const marker = svg("line", { class: "marker", x1: at, x2: at, y1: scale.y(0), y2: MARGIN.top });
    fill(this.plot, this.#axes(scale), lines.reverse(), this.#pointer != null && marker);
    const entry = ([key, name], index) =>
      h(`div.series-${index}`, {}, h("dt", {}, name), h("dd", {}, this.format(shown[key])));
    const moment = this.#pointer != null && h("div.moment", {}, clock(shown.time));
    fill(this.legend, this.series.map(entry), moment);
  }

  #scale(points, width) {
    const end = points.at(-1).time;
    const start = Math.min(points[0].time, end - SHORTEST_MILLISECONDS);
    const values = points.flatMap((point) => this.series.map(([key]) => point[key] ?? 0));
    const top = roundUp(Math.max(this.least, ...values), this.base);
    const across = width - MARGIN.left - MARGIN.right;
    const up = HEIGHT - MARGIN.top - MARGIN.bottom;
    const x = (time) => MARGIN.left + (across * (time - start)) / (end - start);
    const y = (value) => MARGIN.top + up * (1 - value / top);
    return { start, end, top, x, y };
  }

  #axes({ start, end, top, x, y }) {
    const level = (value) => [
      svg("line", { class: "rule", x1: x(start), x2: x(end), y1: y(value), y2: y(value) }),
      svg("text", { x: x(start) - 8, y: y(value) + 4, "text-anchor": "end" }, this.format(value)),
    ];
    const moment = (anchor, index) => {
      const time = start + ((end - start) * index) / 2;
      return svg("text", { x: x(time), y: HEIGHT - 4, "text-anchor": anchor }, clock(time));
    };
    return [GRID_LINES.map((part) => level(part * top)), ["start", "middle", "end"].map(moment)];
  }

  #lines({ x, y }, key, index) {
    const shapes = runs(this.#points, key).map((run) => {
      // Repeating the first point makes a run of one a dot.
      const line = [run[0], ...run].map((point) => `${x(point.time)},${y(point[key])}`).join(" ");
      const area = `${x(run[0].time)},${y(0)} ${line} ${x(run.at(-1).time)},${y(0)}`;
      return [svg("polygon", { points: area }), svg("polyline", { points: line })];
    });
    return svg("g", { class: `series-${index}` }, shapes);
  }
}
