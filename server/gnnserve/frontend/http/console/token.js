// This module asks the user for a token, and shows an error with the way to get past it.

import { hasToken, setToken } from "./api.js";
import { problem } from "./dom.js";

const dialog = document.getElementById("token-dialog");
const input = document.getElementById("token");

/** The page is loaded again whenever the window gets this event. */
export const RETRY = "gnnserve-retry";

function retry() {
  window.dispatchEvent(new Event(RETRY));
}

export function askForToken(reason) {
  document.getElementById("token-reason").textContent = reason;
  input.value = "";
  if (!dialog.open) dialog.showModal();
}

export function tokenReason(error) {
  if (error.reason === "WRITE_DENIED")
    return "This token may not see the graph. The write token may.";
  return hasToken() ? "The server has refused that token." : "This server needs a token.";
}

export function problemFor(error) {
  if (error.needsToken) {
    return problem(tokenReason(error), "Enter a token", () => askForToken(tokenReason(error)));
  }
  return problem(error.message, "Try again", retry);
}

document.getElementById("change-token").addEventListener("click", () => {
  askForToken(
    "A read token shows answers. Features, edges and explanations may need the write token.",
  );
});
document.getElementById("token-cancel").addEventListener("click", () => dialog.close());
document.getElementById("token-form").addEventListener("submit", (event) => {
  event.preventDefault();
  setToken(input.value);
  dialog.close();
  retry();
});
