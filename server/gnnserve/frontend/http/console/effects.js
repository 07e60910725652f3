// This module lists edges, each with its switch, and the effects that an explanation has found.

import { bar, hint, html, nodeLink, short, signed, table } from "./dom.js";
import { featureName } from "./features.js";

/** Keeps every edge's checkbox in step with the what-if, without replacing the focused one. */
export class Switches {
  constructor(whatIf) {
    this.whatIf = whatIf;
    this.edgeByBox = new Map();
  }

  boxFor(edge) {
    const box = html("input", {
      type: "checkbox",
      role: "switch",
      "aria-label": `Keep the edge from ${edge.source} to ${edge.target}`,
      checked: !this.whatIf.isOff(edge),
      disabled: !this.whatIf.canSwitch(edge),
      onchange: () => this.whatIf.toggle(edge),
    });
    this.edgeByBox.set(box, edge);
    return box;
  }

  refresh() {
    for (const [box, edge] of this.edgeByBox) box.checked = !this.whatIf.isOff(edge);
  }
}

function edgeCell(edge, arrow) {
  const [sourceType, relation, targetType] = edge.edge_type;
  const attributes = Object.entries(edge.attributes).map(([name, value]) =>
    Array.isArray(value)
      ? `${name} [${value
          .flat(Infinity)
          .slice(0, 3)
          .map((each) => short(each))}${value.length > 3 ? ",…" : ""}]`
      : `${name} ${short(value)}`,
  );
  const notes = [
    relation !== "to" && relation,
    edge.key != null && `key ${edge.key}`,
    ...attributes,
  ].filter(Boolean);
  return [
    nodeLink(sourceType, edge.source),
    ` ${arrow} `,
    nodeLink(targetType, edge.target),
    notes.length > 0 && html("small", {}, notes.join(" · ")),
  ];
}

/** Show a pair of an edge and its way back by the one that is not of PyG's "rev_" type. */
function facingForward(edge, whatIf) {
  const { reverse } = whatIf.specOf(edge);
  if (!whatIf.undirected || !reverse || !edge.edge_type[1].startsWith("rev_")) return edge;
  return { ...edge, edge_type: reverse, source: edge.target, target: edge.source };
}

function effectCells(effect, effects, output) {
  const change = Number(effect.without) - Number(output);
  const largest = Math.abs(Number(effects[0].without) - Number(output));
  return [
    bar(Math.abs(change) / largest, change < 0 ? "raises" : "lowers"),
    short(effect.without, 4),
    signed(change),
  ];
}

function coverage(hasTriedAll, noun) {
  return hint(
    hasTriedAll
      ? `The server has tried every ${noun} that could matter.`
      : `The server has tried the likeliest ${noun}s.`,
    " Each number is exact.",
  );
}

export function edgeList(edges, switches) {
  return table(
    ["On", "Edge"],
    edges.map((edge) => [switches.boxFor(edge), edgeCell(edge, "→")]),
  );
}

export function edgeEffects(explanation, switches) {
  const { edges, output } = explanation;
  if (!edges.length) return hint("No edge can be taken away from this answer.");
  const arrow = switches.whatIf.undirected ? "—" : "→";
  const rows = edges.map((edge) => [
    switches.boxFor(edge),
    edgeCell(facingForward(edge, switches.whatIf), arrow),
    ...effectCells(edge, edges, output),
  ]);
  return [
    table(["On", "Edge", "", "#Without", "#Change"], rows),
    coverage(explanation.tried_every_edge, "edge"),
  ];
}

export function featureEffects(explanation) {
  const { features, output } = explanation;
  if (!features.length)
    return hint("No feature value that this answer reads differs from its mean.");
  const rows = features.map((feature) => [
    nodeLink(feature.node_type, feature.id),
    featureName(feature.attribute, feature.column, feature.name),
    short(feature.value),
    ...effectCells(feature, features, output),
  ]);
  const headings = ["Node", "Feature", "#Value", "", "#At its mean", "#Change"];
  return [table(headings, rows), coverage(explanation.tried_every_feature, "value")];
}
