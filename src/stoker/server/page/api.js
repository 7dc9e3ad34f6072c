// Calls to the server. Addresses are relative, so the page works under any prefix.

import { askForKey, keyHeaders } from "./key.js";

const SHORTEN = "shorten your message, remove its pictures, or start a new chat.";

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
  const { message, param } = body?.error ?? {};
  // The server advises programs, which have other remedies than this page.
  const [, context] = message?.match(/maximum context length is (\d+) tokens/) ?? [];
  if (context) {
    const limit = `This model's context holds ${context} tokens`;
    return param === "max_tokens"
      ? `${limit}: lower Max tokens in the settings, or leave it empty.`
      : `${limit}, and this chat leaves no room for a reply: ${SHORTEN}`;
  }
  if (response.status === 413) return `This chat is too large for the server: ${SHORTEN}`;
  return message ?? `The server answered with status ${response.status}.`;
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
