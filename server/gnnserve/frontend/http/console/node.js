// A node's page shows its answer, its features, its neighbourhood, and what matters to the answer.

import { answerView, columnName, outputsOf } from "./answer.js";
import { call } from "./api.js";
import { card, count, hint, html, loading, problem, setChildren, short } from "./dom.js";
import { Drawing } from "./drawing.js";
import { Switches, edgeEffects, edgeList, featureEffects } from "./effects.js";
import { FeatureList } from "./features.js";
import { problemFor } from "./token.js";
import { WhatIf, nodeName } from "./whatif.js";

const PAGE_EDGES = 200;
const MAX_CHOICES = 256;

export async function showNode(page, description, typeName, id, signal) {
  const type = description.node_types.find(({ name }) => name === typeName);
  if (!type) return setChildren(page, problem(`The graph has no node type “${typeName}”.`));
  const isInteger = type.id_kind === "integer";
  if (isInteger && !/^\s*(0|-?[1-9]\d{0,18})\s*$/.test(id)) {
    return setChildren(page, problem(`The ids here are whole numbers, and “${id}” is not one.`));
  }
  try {
    await new NodePage(description, type, isInteger ? id.trim() : id, signal).show(page);
  } catch (error) {
    if (error.reason !== "UNKNOWN_NODE") throw error;
    setChildren(page, problem(`The graph has no ${typeName} with the id “${id}”.`));
  }
}

class NodePage {
  constructor(description, type, id, signal) {
    Object.assign(this, { description, type, id, signal });
    this.request = { node_type: type.name, ids: [id] };
    this.whatIf = new WhatIf(description, () => this.onWhatIf());
    this.switches = new Switches(this.whatIf);
    this.labels = new Map();
    // Each part of the page is a box that is filled in once its call has been answered.
    const parts = [
      "answer",
      "assumed",
      "features",
      "drawing",
      "edges",
      "edgeEffects",
      "featureEffects",
    ];
    this.boxes = Object.fromEntries(
      parts.map((name) => [name, html("div", { class: name }, loading())]),
    );
    this.latest = {};
  }

  async show(page) {
    const { type, boxes, id } = this;
    const readRecords = () => call("get_nodes", this.request, this.signal);
    const stored = await (type.output ? call("predict", this.request, this.signal) : readRecords());
    this.stored = stored;
    const title = html("h1", {}, html("small", {}, `${type.name} `), id);
    const answer = card("Answer", boxes.answer, boxes.assumed);
    boxes.answer.setAttribute("aria-live", "polite");
    setChildren(boxes.assumed);
    setChildren(
      boxes.answer,
      type.output
        ? answerView(type.output, stored, null)
        : hint("The model gives no output for this type of node."),
    );
    setChildren(page, title, html("div", { class: "columns" }, answer, loading()));

    let records;
    try {
      records = type.output ? await readRecords() : stored;
    } catch (error) {
      if (!error.needsToken) throw error;
      const note = hint(
        "Features, edges and explanations need the write token, unless the server has --share-graph.",
      );
      return setChildren(
        page,
        title,
        html(
          "div",
          { class: "columns" },
          answer,
          card("The graph is hidden", note, problemFor(error)),
        ),
      );
    }
    this.features = new FeatureList(type.name, id, records, this.whatIf);
    this.drawing = this.makeDrawing();
    setChildren(boxes.features, this.features.element);
    setChildren(boxes.drawing, this.drawing.element);
    const left = html("div", { class: "stack" }, answer, card("Features", boxes.features));
    const right = card("Neighbourhood", type.output && this.controls(), boxes.drawing, boxes.edges);
    const effects = [
      card("Edges that matter", boxes.edgeEffects),
      card("Feature values that matter", boxes.featureEffects),
    ];
    setChildren(
      page,
      title,
      html("div", { class: "columns wide-right" }, left, right),
      type.output && html("div", { class: "columns" }, effects),
    );
    await Promise.all([this.loadEdges(), type.output && this.explain()]);
  }

  /** Make a call for a box. Return null if it has failed, or if a later call has replaced it. */
  async ask(box, name, request) {
    this.latest[box]?.abort();
    const attempt = (this.latest[box] = new AbortController());
    const signal = AbortSignal.any([attempt.signal, this.signal]);
    try {
      return await call(name, request, signal);
    } catch (error) {
      if (!signal.aborted) setChildren(this.boxes[box], problemFor(error));
      return null;
    }
  }

  /** Nodes are coloured by their type, or by their label if the graph has only one type. */
  makeDrawing() {
    const centre = { name: nodeName(this.type.name, this.id), type: this.type.name, id: this.id };
    const types = this.description.node_types.map(({ name }) => name);
    if (types.length > 1) return new Drawing(centre, this.whatIf, types, (node) => node.type);
    return new Drawing(centre, this.whatIf, this.type.output.classes, (node) =>
      this.labels.get(String(node.id)),
    );
  }

  async redraw() {
    this.drawing.draw();
    if (this.description.node_types.length > 1 || !this.type.output.classes.length) return;
    const ids = [...this.drawing.nodes().values()].map((node) => String(node.id));
    // The colours are only an aid, so the drawing does without them if this call fails.
    const answer = await call("predict", { ids, allow_missing: true }, this.signal).catch(
      () => null,
    );
    answer?.labels?.forEach((label, place) => this.labels.set(ids[place], [label].flat()[0]));
    this.drawing.draw();
  }

  controls() {
    const outputs = outputsOf(this.stored);
    const columns = [...outputs.keys()]
      .sort((a, b) => outputs[b] - outputs[a])
      .slice(0, MAX_CHOICES);
    const options = columns.map((column) =>
      html("option", { value: column }, columnName(this.type.output, column)),
    );
    this.column = html("select", { onchange: () => this.explain() }, options);
    const onchange = ({ target }) => {
      this.whatIf.undirected = target.checked;
      this.reset();
      this.explain();
    };
    return html(
      "div",
      { class: "controls" },
      html("label", {}, "Explain ", this.column),
      html(
        "label",
        {},
        html("input", { type: "checkbox", checked: true, onchange }),
        " An edge goes with its way back",
      ),
    );
  }

  async explain() {
    const { boxes, drawing } = this;
    for (const box of [boxes.edgeEffects, boxes.featureEffects])
      setChildren(box, loading("Trying what matters…"));
    const request = { node_type: this.type.name, id: this.id, column: Number(this.column.value) };
    const explanation = await this.ask("edgeEffects", "explain", {
      ...request,
      undirected: this.whatIf.undirected,
    });
    if (!explanation) return setChildren(boxes.featureEffects);
    const lead = () =>
      hint(
        `The output for ${columnName(this.type.output, explanation.column)} is ${short(explanation.output, 4)}.`,
      );
    setChildren(boxes.edgeEffects, lead(), edgeEffects(explanation, this.switches));
    setChildren(boxes.featureEffects, lead(), featureEffects(explanation));
    drawing.output = Number(explanation.output);
    drawing.strong = explanation.edges.filter((edge) => edge.without !== explanation.output);
    await this.redraw();
  }

  async loadEdges(pageToken = "") {
    const request = {
      node_type: this.type.name,
      id: this.id,
      direction: "both",
      limit: PAGE_EDGES,
    };
    const page = await this.ask("edges", "get_edges", { ...request, page_token: pageToken });
    if (!page) return;
    this.drawing.own.push(...page.edges);
    const onclick = () => this.loadEdges(page.next_page_token);
    const more =
      page.next_page_token !== "" &&
      html("button", { type: "button", class: "link", onclick }, "Show more");
    const summary = html(
      "summary",
      {},
      page.num_edges === 1 ? "Its one edge" : `All ${count(page.num_edges)} of its edges`,
    );
    const list = html(
      "details",
      { open: pageToken !== "" },
      summary,
      edgeList(this.drawing.own, this.switches),
      more,
    );
    const advice = hint(
      "Click a node to go there, or an edge to switch it off as a what-if. A hub's drawing shows only some neighbours.",
    );
    setChildren(
      this.boxes.edges,
      page.num_edges ? [advice, list] : hint("This node has no edges."),
    );
    await this.redraw();
  }

  reset() {
    this.features.clear();
    this.whatIf.clear();
  }

  async onWhatIf() {
    const { boxes, whatIf, type } = this;
    this.switches.refresh();
    this.drawing.draw();
    if (!type.output) return;
    const numOff = whatIf.edgesOff.size;
    const parts = [
      numOff && `${numOff} ${numOff > 1 ? "edges" : "edge"} off`,
      whatIf.rows.size && "features edited",
    ];
    const reset = html("button", { type: "button", onclick: () => this.reset() }, "Reset");
    setChildren(
      boxes.assumed,
      whatIf.size > 0 &&
        html("p", {}, html("span", {}, `What-if: ${parts.filter(Boolean).join(", ")}`), reset),
    );
    // The stored answer is fetched again too, because the graph may have changed meanwhile.
    const stored = await this.ask("answer", "predict", this.request);
    if (!stored) return;
    const assumed = whatIf.size
      ? await this.ask("answer", "predict", { ...this.request, assuming: whatIf.change() })
      : undefined;
    if (assumed !== null) setChildren(boxes.answer, answerView(type.output, stored, assumed));
  }
}
