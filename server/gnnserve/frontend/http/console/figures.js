// This module turns two scrapes of the server's metrics into the figures of the time between them.

const DURATION = "gnnserve_request_duration_seconds";
const STAGE = "gnnserve_stage_duration_seconds";

// These calls wait for news or only ask about the server, so they say nothing of its speed.
const UNCOUNTED = new Set(["Describe", "Offsets", "Watch", "Changes", "PredictAll"]);

export const STAGES = [
  "decode",
  "lookup",
  "queue",
  "sample",
  "gather",
  "forward",
  "score",
  "encode",
  "commit",
  "apply",
];

function total(samples, name, matches = () => true) {
  const chosen = samples.filter((sample) => sample.name === name && matches(sample.labels));
  return chosen.reduce((sum, sample) => sum + sample.value, 0);
}

export function graphVersion(samples) {
  return total(samples, "gnnserve_graph_version");
}

export function modelState(samples) {
  const models = samples.filter((sample) => sample.name === "gnnserve_served_model_info");
  return JSON.stringify(models.map((sample) => sample.labels));
}

export function figuresBetween(before, after, seconds) {
  const increase = (name, matches) =>
    Math.max(total(after, name, matches) - total(before, name, matches), 0);
  const isCounted = (labels) => !UNCOUNTED.has(labels.method);
  const bounds = new Set(
    after.filter(({ name }) => name === `${DURATION}_bucket`).map(({ labels }) => labels.le),
  );
  const buckets = [...bounds].map((le) => ({
    bound: Number(le.replace("+Inf", "Infinity")),
    count: increase(
      `${DURATION}_bucket`,
      (labels) => labels.le === le && isCounted(labels) && labels.code === "OK",
    ),
  }));
  const figures = {
    calls: increase(`${DURATION}_count`, isCounted) / seconds,
    errors:
      increase(`${DURATION}_count`, (labels) => isCounted(labels) && labels.code !== "OK") /
      seconds,
    p50: 1000 * quantile(0.5, buckets),
    p99: 1000 * quantile(0.99, buckets),
    stale: total(after, "gnnserve_stale_nodes"),
  };
  for (const stage of STAGES) {
    const isStage = (labels) => labels.stage === stage;
    figures[stage] =
      (1000 * increase(`${STAGE}_sum`, isStage)) / increase(`${STAGE}_count`, isStage);
  }
  return figures;
}

/** Interpolate within cumulative buckets, as Prometheus does. With no calls, the result is NaN. */
function quantile(share, buckets) {
  const rank = share * buckets.at(-1).count;
  let below = { bound: 0, count: 0 };
  for (const bucket of buckets) {
    if (rank && bucket.count >= rank) {
      if (bucket.bound === Infinity) return below.bound;
      return (
        below.bound +
        ((bucket.bound - below.bound) * (rank - below.count)) / (bucket.count - below.count)
      );
    }
    below = bucket;
  }
  return NaN;
}
