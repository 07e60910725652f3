// This module shows a node's answer, and how a what-if has moved it.

import { bar, hint, html, short, signed, table } from "./dom.js";

const ROWS_SHOWN = 8;

function isOneNumber(output) {
  return output.shape.reduce((product, size) => product * size, 1) === 1;
}

/** Return the name of an output's column. A yes-or-no output is the score of its last name. */
export function columnName(output, column) {
  if (!output.classes.length) return isOneNumber(output) ? "output" : `column ${column}`;
  return isOneNumber(output) ? output.classes.at(-1) : output.classes[column];
}

export function outputsOf(prediction) {
  return [prediction.outputs[0]].flat(Infinity).map(Number);
}

/** Return each column's probability, or null if the outputs are not known to be class scores. */
function probabilitiesOf(output, values) {
  if (output.probabilities) return values;
  if (output.activation === "sigmoid") return values.map((value) => 1 / (1 + Math.exp(-value)));
  if (!output.classes.length || isOneNumber(output)) return null;
  const largest = Math.max(...values);
  const weights = values.map((value) => Math.exp(value - largest));
  const sum = weights.reduce((a, b) => a + b);
  return weights.map((weight) => weight / sum);
}

function labelOf(prediction) {
  const label = prediction.labels[0];
  if (label === null) return "no label";
  return Array.isArray(label) ? label.join(", ") || "no class" : String(label);
}

/** `assumed` is the prediction under the what-if, or null if nothing is assumed. */
export function answerView(output, stored, assumed) {
  const before = outputsOf(stored);
  const values = outputsOf(assumed ?? stored);
  const probabilities = probabilitiesOf(output, values);
  // The columns keep the stored answer's order, so that a what-if moves bars and not rows.
  const byStored = [...before.keys()].sort((a, b) => before[b] - before[a]).slice(0, ROWS_SHOWN);
  const columns = new Set(
    [...byStored, values.indexOf(Math.max(...values))].filter((column) => column >= 0),
  );
  const rows = [...columns].map((column) => [
    columnName(output, column),
    ...(probabilities
      ? [bar(probabilities[column]), `${(100 * probabilities[column]).toFixed(1)}%`]
      : []),
    short(values[column], 4),
    ...(assumed ? [signed(values[column] - before[column])] : []),
  ]);
  const headings = probabilities ? ["Class", "", "#Probability", "#Output"] : ["Column", "#Output"];
  const hasLabel = probabilities && stored.labels;
  const hasMoved = hasLabel && assumed && labelOf(assumed) !== labelOf(stored);
  return [
    hasLabel &&
      html(
        "p",
        { class: "label" },
        labelOf(assumed ?? stored),
        hasMoved ? html("small", {}, ` was ${labelOf(stored)}`) : null,
      ),
    table(assumed ? [...headings, "#Change"] : headings, rows),
    values.length > columns.size && hint(`These are the largest of ${values.length} outputs.`),
  ];
}
