// Calls to the server. Addresses are relative, so the page works under any prefix.

import { complaint } from "./complaints.js";
import { askForKey, keyHeaders } from "./key.js";

/** With `asks: false`, it does not ask for a key. */
export async function listModels(options) {
  return (await (await call("v1/models", options)).json()).data;
}

/** Any request loads its model, and this one does nothing else. */
export const loadModel = (model) => post("tokenize", { model, prompt: "" });

/** Yields the chunks of one reply. Throws unless the stream comes to its proper end. */
export async function* streamChat(fields, signal) {
  const streaming = { stream: true, stream_options: { include_usage: true } };
  const response = await post("v1/chat/completions", { ...fields, ...streaming }, signal);
  for await (const line of lines(response.body)) {
    if (!line.startsWith("data:")) continue;
    const data = line.slice("data:".length).trim();
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new Error(complaint(chunk.error.code, chunk.error));
    yield chunk;
  }
  throw new Error("The connection was lost before the reply was complete.");
}

function post(path, fields, signal) {
  return call(path, { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(fields), signal });
}

async function call(path, { asks = true, ...options } = {}) {
  for (;;) {
    const headers = { ...options.headers, ...keyHeaders() };
    const response = await fetch(path, { ...options, headers }).catch(() => {
      throw new Error("The server does not answer. Is it still running?");
    });
    if (response.ok) return response;
    if (response.status !== 401) {
      const body = await response.json().catch(() => null); // a proxy's error need not be JSON
      throw new Error(complaint(response.status, body?.error));
    }
    if (!(asks && (await askForKey()))) throw new Error("This server needs its API key. Send again to give it.");
  }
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
