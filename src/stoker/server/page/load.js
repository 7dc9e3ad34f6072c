// The whole server's load, read from its Prometheus metrics while the tab is visible.

import { byId } from "./dom.js";
import { plot } from "./plot.js";

const PERIOD_MS = 1000;
const PATIENCE_MS = 5000;

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 }).format;
const share = new Intl.NumberFormat("en", { style: "percent", maximumSignificantDigits: 2 }).format;
const plots = {
  rate: plot("Tokens per second", 10, whole),
  queue: plot("Queue", 4, whole),
  cache: plot("KV cache", 0.01, share),
};

export async function watchLoad() {
  byId("plots").append(...Object.values(plots).map((each) => each.node));
  let before = null;
  for (;;) {
    const reading = document.hidden ? null : await scrape().catch(() => null);
    const now = performance.now() / 1000;
    const counted = reading && before && reading.tokens >= before.tokens; // not across a restart
    plots.rate.add(now, counted ? (reading.tokens - before.tokens) / (now - before.now) : null);
    plots.queue.add(now, reading?.waiting ?? null);
    plots.cache.add(now, reading?.cache ?? null);
    if (!document.hidden) {
      byId("load-state").textContent = reading ? `${reading.running} running` : "no answer";
    }
    before = reading && { ...reading, now };
    await new Promise((resolve) => setTimeout(resolve, PERIOD_MS));
  }
}

async function scrape() {
  const response = await fetch("metrics", { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (!response.ok) return null;
  const text = await response.text();
  // A metric has one sample for each engine.
  const samples = (name) =>
    Array.from(text.matchAll(new RegExp(`^vllm:${name}\\{.* (\\S+)$`, "gm")), (match) => +match[1]);
  const total = (name) => samples(name).reduce((sum, value) => sum + value, 0);
  return {
    tokens: total("generation_tokens_total"),
    running: total("num_requests_running"),
    waiting: total("num_requests_waiting"),
    cache: Math.max(0, ...samples("kv_cache_usage_perc")),
  };
}
