// This module lists a node's feature values, each of which the user may edit as a what-if.

import { count, hint, html, setChildren, table } from "./dom.js";

const PAGE_ROWS = 8;

export function featureName(attribute, column, name) {
  return name || `${attribute}[${column}]`;
}

/** Put flat values back into the nested shape of `like`. */
function shaped(flat, like) {
  const remaining = flat.values();
  const fill = (part) => (Array.isArray(part) ? part.map(fill) : remaining.next().value);
  return fill(like);
}

export class FeatureList {
  /** `records` is the response of get_nodes for this one node. */
  constructor(type, id, records, whatIf) {
    this.node = { type, id };
    this.whatIf = whatIf;
    this.storedRows = Object.fromEntries(
      Object.entries(records.attributes).map(([name, rows]) => [name, rows[0]]),
    );
    this.values = Object.entries(this.storedRows).flatMap(([attribute, row]) =>
      [row].flat(Infinity).map((stored, column) => {
        const packedName = attribute === "x" ? records.feature_names[column] : "";
        const name = Array.isArray(row)
          ? featureName(attribute, column, packedName)
          : packedName || attribute;
        return { attribute, name, stored, edited: null };
      }),
    );
    this.numShown = PAGE_ROWS;
    this.list = html("div");
    this.filter = html("input", {
      type: "search",
      placeholder: "Filter by name",
      "aria-label": "Filter features",
      oninput: () => this.draw(),
    });
    this.element = html("div", {}, this.values.length > PAGE_ROWS && this.filter, this.list);
    this.draw();
  }

  clear() {
    this.values.forEach((value) => (value.edited = null));
    this.draw();
  }

  draw() {
    if (!this.values.length)
      return setChildren(this.list, hint("Nodes of this type have no features."));
    const wanted = this.filter.value.toLowerCase();
    const matching = this.values.filter(({ name }) => name.toLowerCase().includes(wanted));
    // In a long row, such as a bag of words, the values that are not zero come first.
    if (this.values.length > PAGE_ROWS)
      matching.sort((a, b) => (a.stored === 0) - (b.stored === 0));
    const shown = matching.slice(0, this.numShown);
    const showMore = () => {
      this.numShown += 4 * PAGE_ROWS;
      this.draw();
      this.list.querySelectorAll("input")[shown.length].focus();
    };
    const more =
      shown.length < matching.length &&
      html("button", { type: "button", class: "link", onclick: showMore }, "Show more");
    setChildren(
      this.list,
      shown.length > 0 &&
        table(
          ["Feature", "#Value"],
          shown.map((value) => [value.name, this.inputFor(value)]),
        ),
      shown.length < this.values.length &&
        hint(`${shown.length} of ${count(this.values.length)} values. `, more),
    );
  }

  inputFor(value) {
    const onchange = ({ target: input }) => {
      const text = input.value.trim();
      input.setCustomValidity(
        Number.isFinite(Number(text)) || text === String(value.stored) ? "" : "Enter a number.",
      );
      if (!input.reportValidity()) return;
      value.edited = text === "" || text === String(value.stored) ? null : Number(text);
      input.value = value.edited ?? value.stored;
      input.classList.toggle("edited", value.edited !== null);
      this.assume(value.attribute);
    };
    const className = value.edited === null ? "value" : "value edited";
    const text = String(value.edited ?? value.stored);
    return html("input", { class: className, "aria-label": value.name, value: text, onchange });
  }

  assume(attribute) {
    const values = this.values.filter((value) => value.attribute === attribute);
    const row = shaped(
      values.map((value) => value.edited ?? value.stored),
      this.storedRows[attribute],
    );
    const isEdited = values.some((value) => value.edited !== null);
    this.whatIf.setRow(this.node.type, this.node.id, attribute, isEdited ? row : null);
  }
}
