// This module draws a line chart of up to the last two minutes.

import { card, html, onWidth, setChildren, short, svg } from "./dom.js";

export const WINDOW_SECONDS = 120;
const HEIGHT = 150;
const MARGIN = { top: 10, right: 8, bottom: 22, left: 44 };

export class Chart {
  /** `series` maps the name of a figure to its caption. `emptyText` shows while none has a value. */
  constructor(title, series, emptyText) {
    this.series = Object.entries(series);
    this.emptyText = emptyText;
    this.points = [];
    this.plot = html("div", { class: "plot" });
    this.legend = html("ul", { class: "legend" });
    this.element = card(title, this.plot, this.legend);
    onWidth(this.plot, () => this.show(this.points));
  }

  /** Each point has a `time` in seconds, and a value or NaN for each figure. */
  show(points) {
    this.points = points;
    const valuesOf = (name) => points.map((point) => point[name]).filter(Number.isFinite);
    const shown = this.series
      .map(([name, caption], place) => ({
        name,
        caption,
        colour: `colour-${place}`,
        values: valuesOf(name),
      }))
      .filter(({ values }) => values.length);
    const width = this.plot.clientWidth;
    const top = roundedUp(Math.max(0, ...shown.flatMap(({ values }) => values)));
    const right = width - MARGIN.right;
    const bottom = HEIGHT - MARGIN.bottom;
    const age = points.length ? points.at(-1).time - points[0].time : 0;
    const span = [15, 30, 60].find((seconds) => seconds >= age) ?? WINDOW_SECONDS;
    const x = (time) => right - ((right - MARGIN.left) * (points.at(-1).time - time)) / span;
    const y = (value) => bottom - ((bottom - MARGIN.top) * value) / top;

    const grid = [0, top / 2, top].map((value) => [
      svg("line", { class: "grid", x1: MARGIN.left, x2: right, y1: y(value), y2: y(value) }),
      svg("text", { x: MARGIN.left - 6, y: y(value) + 4, "text-anchor": "end" }, compact(value)),
    ]);
    const times = [
      svg("text", { x: MARGIN.left, y: HEIGHT - 4 }, `${span} seconds ago`),
      svg("text", { x: right, y: HEIGHT - 4, "text-anchor": "end" }, "now"),
    ];
    const lines = shown.map(({ name, colour }) =>
      svg("path", { class: `line ${colour}`, d: pathOf(points, name, x, y) }),
    );
    const middle = { x: (MARGIN.left + right) / 2, y: HEIGHT / 3, "text-anchor": "middle" };
    const empty =
      !shown.length && svg("text", middle, points.length ? this.emptyText : "Measuring…");
    setChildren(
      this.plot,
      svg("svg", { width, height: HEIGHT, "aria-hidden": "true" }, grid, times, lines, empty),
    );
    const entries = shown.map(({ caption, colour, values }) =>
      html(
        "li",
        {},
        html("i", { class: colour }),
        `${caption} `,
        html("b", {}, short(values.at(-1))),
      ),
    );
    setChildren(this.legend, entries);
  }
}

/** A gap in the values breaks the line. A value between two gaps shows as a dot. */
function pathOf(points, name, x, y) {
  const steps = points.map((point, place) => {
    if (!Number.isFinite(point[name])) return "";
    const position = `${x(point.time)} ${y(point[name])}`;
    return Number.isFinite(points[place - 1]?.[name]) ? `L${position}` : `M${position}h0`;
  });
  return steps.join("");
}

function roundedUp(value) {
  if (!value) return 1;
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 4, 6, 8, 10].find((step) => step * power >= value);
}

function compact(value) {
  return value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 2 });
}
