// This module chooses the page that the address asks for: the overview, or one node.

import { call, setModel } from "./api.js";
import { html, loading, nodeHref, setChildren } from "./dom.js";
import { showNode } from "./node.js";
import { showOverview } from "./overview.js";
import { RETRY, askForToken, problemFor, tokenReason } from "./token.js";

const WARM_UP_POLL_MS = 1000;

const page = document.getElementById("page");
const modelChooser = document.getElementById("model");
const searchType = document.getElementById("search-type");
const searchId = document.getElementById("search-id");

// Leaving a page aborts its calls, so that no late answer lands on the next page.
let visit = new AbortController();

async function route() {
  visit.abort();
  visit = new AbortController();
  const { signal } = visit;
  const asked = new URLSearchParams(location.hash.slice(1));
  setChildren(page, loading());
  try {
    const description = await describeOnceWarm(signal);
    offerModels(description);
    offerTypes(description, asked.get("type"));
    if (asked.has("id")) {
      document.title = `${asked.get("id")} · gnnserve`;
      await showNode(
        page,
        description,
        asked.get("type") || searchType.value,
        asked.get("id"),
        signal,
      );
    } else {
      document.title = "gnnserve";
      showOverview(page, description, signal);
    }
  } catch (error) {
    if (signal.aborted) return;
    setChildren(page, problemFor(error));
    if (error.needsToken) askForToken(tokenReason(error));
  }
}

async function describeOnceWarm(signal) {
  for (;;) {
    try {
      return await call("describe", {}, signal);
    } catch (error) {
      if (error.reason === "UNKNOWN_MODEL") {
        setModel(""); // The server has been restarted without the model that this tab had chosen.
        continue;
      }
      if (error.reason !== "NOT_SERVING") throw error;
      setChildren(page, loading("The server is warming up…"));
      await new Promise((resolve) => setTimeout(resolve, WARM_UP_POLL_MS));
    }
  }
}

function offerModels({ model, models }) {
  const options = models.map((name) =>
    html("option", { value: name, selected: name === model }, name),
  );
  setChildren(modelChooser, options);
  modelChooser.hidden = models.length === 1;
}

function offerTypes(description, chosen) {
  const types = description.node_types;
  const preferred = chosen || searchType.value || types.find((type) => type.output)?.name;
  const options = types.map(({ name }) =>
    html("option", { value: name, selected: name === preferred }, name),
  );
  setChildren(searchType, options);
  searchType.hidden = types.length === 1;
}

document.getElementById("search").addEventListener("submit", (event) => {
  event.preventDefault();
  const before = location.hash;
  location.hash = nodeHref(searchType.value, searchId.value);
  if (location.hash === before) route();
});
modelChooser.addEventListener("change", () => {
  setModel(modelChooser.value);
  route();
});
window.addEventListener("hashchange", () => {
  // The link that had the focus is about to go, so a keyboard starts again at the new page.
  page.focus({ preventScroll: true });
  window.scrollTo(0, 0);
  route();
});
window.addEventListener(RETRY, route);
route();
