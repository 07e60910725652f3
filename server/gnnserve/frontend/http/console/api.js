// This module calls the server, with the user's token if there is one.

const TOKEN_KEY = "gnnserve-token";
const MODEL_KEY = "gnnserve-model";

export class ApiError extends Error {
  constructor(message, reason) {
    super(message);
    this.reason = reason;
  }

  get needsToken() {
    return this.reason === "BAD_TOKEN" || this.reason === "WRITE_DENIED";
  }
}

export function hasToken() {
  return Boolean(sessionStorage.getItem(TOKEN_KEY));
}

export function setToken(token) {
  sessionStorage.setItem(TOKEN_KEY, token.trim());
}

/** Choose the model that every later call asks. "" stands for the default one. */
export function setModel(name) {
  sessionStorage.setItem(MODEL_KEY, name);
}

async function send(path, options) {
  const headers = { "Content-Type": "application/json", "X-Timeout-Seconds": "600" };
  if (hasToken()) headers.Authorization = `Bearer ${sessionStorage.getItem(TOKEN_KEY)}`;
  let response;
  try {
    response = await fetch(path, { ...options, headers });
  } catch (error) {
    if (error.name === "AbortError") throw error;
    throw new ApiError("The server does not answer.", "NO_ANSWER");
  }
  if (!response.ok) {
    const failure = await response
      .json()
      .catch(() => ({ error: `HTTP status ${response.status}` }));
    throw new ApiError(failure.error, failure.reason);
  }
  return response;
}

/** Make one call, such as `call("predict", { ids: [7] })`. Aborting `signal` cancels it. */
export async function call(name, request, signal) {
  const model = sessionStorage.getItem(MODEL_KEY) || undefined;
  const response = await send(`v1/${name}`, {
    method: "POST",
    body: JSON.stringify({ ...request, model }),
    signal,
  });
  return response.json();
}

/** Return the server's Prometheus samples, each as { name, labels, value }. */
export async function scrape(signal) {
  const text = await (await send("metrics", { signal })).text();
  const samples = [];
  for (const [, name, labelText = "", value] of text.matchAll(
    /^(gnnserve_\w+)(?:\{(.*)\})? (\S+)$/gm,
  )) {
    const pairs = [...labelText.matchAll(/(\w+)="((?:[^"\\]|\\.)*)"/g)].map((match) =>
      match.slice(1),
    );
    samples.push({ name, labels: Object.fromEntries(pairs), value: Number(value) });
  }
  return samples;
}
