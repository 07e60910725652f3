// The overview shows the model, its plan, the graph's counts and live charts.

import { call, scrape } from "./api.js";
import { Chart, WINDOW_SECONDS } from "./chart.js";
import { compareCard } from "./compare.js";
import { card, count, hint, html, nodeLink, problem, setChildren, table } from "./dom.js";
import { STAGES, figuresBetween, graphVersion, modelState } from "./figures.js";

const POLL_MS = 1000;
const EXAMPLES = 5;

export function showOverview(page, description, signal) {
  const facts = html("div", { class: "columns" }, modelCard(description), graphCard(description));
  const examples = html("p", { class: "examples" });
  const trouble = html("div");
  const noCalls = "No calls yet";
  const charts = [
    new Chart("Calls a second", { calls: "all", errors: "failed" }, noCalls),
    new Chart("Latency, ms", { p50: "p50", p99: "p99" }, noCalls),
    new Chart(
      "Mean time by stage, ms",
      Object.fromEntries(STAGES.map((stage) => [stage, stage])),
      noCalls,
    ),
    new Chart("Stale nodes", { stale: "waiting to be computed again" }),
  ];
  const chartGrid = html(
    "div",
    { class: "columns" },
    charts.map((chart) => chart.element),
  );
  const comparing = compareCard(description, signal);
  setChildren(page, html("h1", {}, "Overview"), examples, trouble, facts, comparing, chartGrid);
  showExamples(examples, description, signal);

  let last = null;
  let points = [];
  async function poll() {
    const samples = await scrape(signal);
    const time = performance.now() / 1000;
    const state = `${graphVersion(samples)} ${modelState(samples)}`;
    if (last) {
      points = points.filter((point) => point.time > time - WINDOW_SECONDS);
      points.push({ time, ...figuresBetween(last.samples, samples, time - last.time) });
      charts.forEach((chart) => chart.show(points));
    }
    if (state !== last?.state) {
      const latest = await call("describe", {}, signal);
      setChildren(facts, modelCard(latest), graphCard(latest));
    }
    last = { samples, time, state };
  }
  async function keepPolling() {
    try {
      await poll();
      setChildren(trouble);
    } catch (error) {
      if (!trouble.hasChildNodes())
        setChildren(trouble, problem(`${error.message} The console keeps trying.`));
    }
    if (!signal.aborted) setTimeout(keepPolling, POLL_MS);
  }
  keepPolling();
}

async function showExamples(into, description, signal) {
  const type = description.node_types.find((each) => each.output)?.name;
  if (!type) return;
  // The examples are only a convenience, and the polling reports any trouble with the server.
  const { ids } = await call("predict_all", { node_type: type, ids_only: true }, signal).catch(
    () => ({ ids: [] }),
  );
  if (ids.length)
    setChildren(
      into,
      "Open a node: ",
      ids.slice(0, EXAMPLES).map((id) => nodeLink(type, id)),
    );
}

function modelCard(description) {
  const { hops, plan_reason: reason } = description;
  const facts = {
    Plan: description.plan,
    Exactness: description.exactness,
    Compiled: description.compiled ? "yes" : "no",
    Hops: hops == null ? "whole graph" : String(hops),
    Device: description.device,
  };
  const entries = Object.entries(facts).map(([name, value]) =>
    html("div", {}, html("dt", {}, name), html("dd", {}, value)),
  );
  return card(
    "Model",
    html("dl", { class: "facts" }, entries),
    html("p", {}, `${reason[0].toUpperCase()}${reason.slice(1)}.`),
    hint(
      "Model version ",
      html("code", {}, description.model_version),
      `, on gnnserve ${description.server_version}`,
    ),
  );
}

function graphCard(description) {
  const attributesOf = (type) =>
    type.attributes
      .map(({ name, shape }) => (shape.length ? `${name}[${shape}]` : name))
      .join(", ");
  const nodeRows = description.node_types.map((type) => [
    type.name,
    attributesOf(type),
    count(type.num_nodes),
  ]);
  const edgeRows = description.edge_types.map((type) => [
    `${type.source} → ${type.relation} → ${type.target}`,
    attributesOf(type),
    count(type.num_edges),
  ]);
  const access = description.writable ? "It accepts updates." : "It is read-only.";
  return card(
    "Graph",
    table(["Type", "Attributes", "#Nodes or edges"], [...nodeRows, ...edgeRows]),
    hint(`The graph is at version ${count(description.graph_version)}. ${access}`),
  );
}
