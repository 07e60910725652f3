// This module draws a node's neighbourhood, with the edges that matter marked.

import { html, nodeHref, onWidth, setChildren, short, svg } from "./dom.js";
import { placeNodes } from "./layout.js";
import { endsOf } from "./whatif.js";

const NUM_COLOURS = 10;
const NARROW_PIXELS = 520;
const RADIUS = 8;

export class Drawing {
  /** `groupOf` gives the name by which a node is coloured. `groups` lists those names in order. */
  constructor(centre, whatIf, groups, groupOf) {
    Object.assign(this, { centre, whatIf, groups, groupOf, own: [], strong: [], output: 0 });
    this.plot = html("div", { class: "drawing" });
    this.legend = html("ul", { class: "legend" });
    this.element = html("div", {}, this.plot, this.legend);
    onWidth(this.plot, () => this.draw());
  }

  /** Return the nodes that the drawing has room for. */
  nodes() {
    return placeNodes(
      this.centre,
      this.strong,
      this.own,
      this.plot.clientWidth < NARROW_PIXELS ? 10 : 20,
    );
  }

  draw() {
    const width = this.plot.clientWidth;
    if (!width) return;
    const isNarrow = width < NARROW_PIXELS;
    const height = isNarrow ? 440 : 470;
    const nodes = this.nodes();
    const hasOuterRing = [...nodes.values()].some((node) => node.ring === 2);
    for (const node of nodes.values()) {
      const reach = [0, hasOuterRing ? 0.52 : 0.85, 1][node.ring];
      node.x = width / 2 + reach * (width / 2 - (isNarrow ? 36 : 130)) * Math.cos(node.angle ?? 0);
      node.y = height / 2 + reach * (height / 2 - 32) * Math.sin(node.angle ?? 0);
    }

    // Edges that are switched together are drawn as one line. The strong ones are drawn on top.
    const edges = new Map(
      [...this.own, ...this.strong].map((edge) => [this.whatIf.nameOf(edge), edge]),
    );
    const drawn = [...edges.values()].filter((edge) =>
      endsOf(edge).every((name) => nodes.has(name)),
    );
    drawn.sort((a, b) => ("without" in a) - ("without" in b));
    const lines = drawn.map((edge) => this.line(edge, nodes));
    const marks = [...nodes.values()].map((node) => this.mark(node, isNarrow));
    setChildren(
      this.plot,
      svg("svg", { width, height, role: "group", "aria-label": "Drawing" }, lines, marks),
    );

    const present = new Set([...nodes.values()].map(this.groupOf));
    const entry = (className, text) => html("li", {}, html("i", { class: className }), text);
    setChildren(
      this.legend,
      this.strong.length > 0 && [
        entry("stroke raises", "raises the output"),
        entry("stroke lowers", "lowers it"),
      ],
      this.groups
        .filter((group) => present.has(group))
        .map((group) => entry(this.colourOf(group), group)),
    );
  }

  colourOf(group) {
    const place = this.groups.indexOf(group);
    return place < 0 ? "colour-none" : `colour-${place % NUM_COLOURS}`;
  }

  line(edge, nodes) {
    const [from, to] = endsOf(edge).map((name) => nodes.get(name));
    const effect = this.output - Number(edge.without ?? this.output);
    const largest = Math.abs(this.output - Number(this.strong[0]?.without));
    const classes = [
      "edge",
      effect > 0 && "raises",
      effect < 0 && "lowers",
      this.whatIf.isOff(edge) && "off",
    ];
    const d =
      from === to
        ? `M${from.x} ${from.y}c-36 -44 36 -44 0 0`
        : pathBetween(from, to, this.whatIf.undirected);
    const stroke = svg("path", {
      d,
      "stroke-width": effect ? 1.5 + (4.5 * Math.abs(effect)) / largest || 6 : 1.2,
    });
    const without =
      "without" in edge ? `. Without it, the output is ${short(edge.without, 4)}` : "";
    const title = svg("title", {}, `${edge.source} → ${edge.target}${without}`);
    const onclick = () => this.whatIf.canSwitch(edge) && this.whatIf.toggle(edge);
    return svg(
      "g",
      { class: classes.filter(Boolean).join(" "), onclick },
      title,
      stroke,
      svg("path", { d, class: "target" }),
    );
  }

  mark(node, isNarrow) {
    const maxLetters = isNarrow ? 9 : 19;
    const letters = [...String(node.id)];
    const text =
      letters.length > maxLetters
        ? `${letters.slice(0, maxLetters - 1).join("")}…`
        : letters.join("");
    const group = this.groupOf(node);
    const circle = svg("circle", {
      cx: node.x,
      cy: node.y,
      r: node.ring ? RADIUS : 1.6 * RADIUS,
      class: this.colourOf(group),
    });
    const title = svg("title", {}, group ? `${node.id} (${group})` : String(node.id));
    const label = svg("text", labelPosition(node, isNarrow), text);
    if (!node.ring) return svg("g", { class: "node centre" }, title, circle, !isNarrow && label);
    return svg(
      "a",
      { class: "node", href: nodeHref(node.type, node.id), "aria-label": String(node.id) },
      title,
      circle,
      label,
    );
  }
}

/** A directed edge bends to its right, away from its way back, and has an arrowhead. */
function pathBetween(from, to, undirected) {
  if (undirected) return `M${from.x} ${from.y}L${to.x} ${to.y}`;
  const length = Math.hypot(to.x - from.x, to.y - from.y);
  const [dx, dy] = [(to.x - from.x) / length, (to.y - from.y) / length];
  const [x, y] = [(from.x + to.x) / 2 - 9 * dy, (from.y + to.y) / 2 + 9 * dx];
  const arrow = `M${x - 6 * dx - 5 * dy} ${y - 6 * dy + 5 * dx}L${x} ${y}L${x - 6 * dx + 5 * dy} ${y - 6 * dy - 5 * dx}`;
  return `M${from.x} ${from.y}Q${x - 9 * dy} ${y + 9 * dx} ${to.x} ${to.y}${arrow}`;
}

/** A label points away from the middle, unless the node's own edges lead that way or room is short. */
function labelPosition({ x, y, angle, ring, children }, isNarrow) {
  if (!ring) return { x, y: y + 3.6 * RADIUS, "text-anchor": "middle" };
  const [cos, sin] = [Math.cos(angle), Math.sin(angle)];
  if (isNarrow || Math.abs(cos) < 0.15 || (ring === 1 && children.length)) {
    return { x, y: y + (sin > 0 ? RADIUS + 14 : -RADIUS - 6), "text-anchor": "middle" };
  }
  return {
    x: x + Math.sign(cos) * (RADIUS + 4),
    y: y + 4 + 6 * sin,
    "text-anchor": cos > 0 ? "start" : "end",
  };
}
