// This module compares the chosen model with another one, on every node.

import { call } from "./api.js";
import { card, count, hint, html, loading, nodeLink, setChildren, short, table } from "./dom.js";
import { problemFor } from "./token.js";

/** Return the card in which a user compares two models, or null if there is only one. */
export function compareCard(description, signal) {
  const others = description.models.filter((name) => name !== description.model);
  if (!others.length) return null;
  const chooser = html(
    "select",
    { "aria-label": "The other model" },
    others.map((name) => html("option", { value: name }, name)),
  );
  const button = html("button", { class: "primary" }, "Compare");
  const result = html("div", { "aria-live": "polite" });

  async function compare(event) {
    event.preventDefault();
    const names = [description.model, chooser.value];
    button.disabled = true;
    setChildren(result, loading("Evaluating both models on every node…"));
    try {
      const comparison = await call("compare", { other_model: chooser.value }, signal);
      setChildren(result, comparisonView(comparison, names));
    } catch (error) {
      if (!signal.aborted) setChildren(result, problemFor(error));
    }
    button.disabled = false;
  }

  const words = html("span", {}, `What changes from ${description.model} to`);
  const form = html("form", { class: "comparing", onsubmit: compare }, words, chooser, button);
  return card("Compare", form, result);
}

function comparisonView(comparison, names) {
  const { num_nodes: total, labels_changed: changed, max_difference: largest } = comparison;
  const hasLabels = changed != null;
  const facts = {
    Nodes: count(total),
    "Labels changed": hasLabels && `${count(changed)} (${((100 * changed) / total).toFixed(1)}%)`,
    "Largest difference": largest != null && short(largest, 4),
  };
  const entries = Object.entries(facts).map(
    ([name, value]) => value && html("div", {}, html("dt", {}, name), html("dd", {}, value)),
  );
  const rows = comparison.moved.map((move) => [
    nodeLink(move.node_type, move.id),
    ...(hasLabels ? [move.label, move.other_label] : []),
    short(move.difference, 4),
  ]);
  return [
    html("dl", { class: "facts" }, entries),
    rows.length
      ? table(["Moved most", ...(hasLabels ? names : []), "#Difference"], rows)
      : html("p", {}, "The two models give the same answers."),
    hint(`Both models were evaluated at graph version ${count(comparison.graph_version)}.`),
  ];
}
