// Calls to the server. Addresses are relative, so the page works under any prefix.

import { askForKey, keyHeaders } from "./key.js";

export async function listModels() {
  const { data } = await (await call("v1/models")).json();
  return data.map((card) => card.id);
}

/** Yields the chunks of one reply. Throws unless the stream comes to its proper end. */
export async function* streamChat(fields, signal) {
  const response = await call("v1/chat/completions", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ ...fields, stream: true, stream_options: { include_usage: true } }),
    signal,
  });
  for await (const line of lines(response.body)) {
    if (!line.startsWith("data:")) continue;
    const data = line.slice("data:".length).trim();
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new Error(chunk.error.message);
    yield chunk;
  }
  throw new Error("The connection was lost before the reply was complete.");
}

async function call(path, options = {}) {
  for (;;) {
    const headers = { ...options.headers, ...keyHeaders() };
    const response = await fetch(path, { ...options, headers }).catch(() => {
      throw new Error("The server does not answer. Is it still running?");
    });
    if (response.ok) return response;
    if (response.status !== 401) throw new Error(await complaint(response));
    if (!(await askForKey())) throw new Error("This server needs its API key. Send again to give it.");
  }
}

async function complaint(response) {
  const body = await response.json().catch(() => null); // a proxy's error need not be JSON
  return body?.error?.message ?? `The server answered with status ${response.status}.`;
}

/** Ends early if the connection breaks. */
async function* lines(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const whole = (rest + value).split("\n");
    rest = whole.pop();
    yield* whole;
  }
}
