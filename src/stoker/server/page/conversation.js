// The turns so far, on the screen and in the tab's storage, and the exchange that adds two more.

import { streamChat } from "./api.js";
import { byId } from "./dom.js";
import { scrollToEnd, whileFollowing } from "./follow.js";
import { kept } from "./tab.js";
import { questionView, replyView } from "./turns.js";

const SAVING_PERIOD_MS = 1000; // of a running reply, in case the tab crashes

const saved = kept("conversation");
const list = byId("turns");
const save = () => saved.write(turns);

/** A question and its reply, and so on. Only this module changes it. */
export const turns = saved.read([]);

/** What a turn's buttons do: `retry`, `edit` and `remove`. Each is given the place of its question. */
export const actions = {};

/** Whether a reload has found a reply running, and its question if it had not a word. That is in no turn. */
export const wasInterrupted = turns.length > 0 && turns.at(-1).note === undefined;
export const unanswered = endInterruptedReply();

setTurns([...turns]);
scrollToEnd();

export function setTurns(others) {
  turns.splice(0, Infinity, ...others);
  save();
  list.replaceChildren(...turns.map((turn, place) => (place % 2 ? replyAt(place, turn).node : questionAt(place, turn))));
}

function questionAt(place, turn) {
  return questionView(turn, { edit: (text) => actions.edit(place, text), remove: () => actions.remove(place) });
}

function replyAt(place, turn) {
  return replyView(turn, { retry: () => actions.retry(place - 1) });
}

/**
 * Streams the reply to `question`. Resolves to the error, if there was one, and to whether the
 * question was answered: a reply that fails or is stopped before its first word leaves no trace.
 */
export async function exchange(question, { system, ...fields }, signal) {
  const reply = { role: "assistant", content: "", reasoning: "" };
  const messages = [...turns, question].map(asMessage);
  if (system) messages.unshift({ role: "system", content: system });

  const asked = questionAt(turns.length, question);
  const view = replyAt(turns.length + 1, reply);
  list.append(asked, view.node);
  scrollToEnd();
  turns.push(question, reply);
  save();
  const saving = setInterval(save, SAVING_PERIOD_MS);
  addEventListener("pagehide", save);

  let frame = null;
  const paint = () => {
    cancelAnimationFrame(frame);
    frame = null;
    whileFollowing(view.update);
  };
  let error = null;
  try {
    const chunks = streamChat({ ...fields, messages }, signal);
    reply.note = await read(chunks, reply, () => (frame ??= requestAnimationFrame(paint)));
  } catch (caught) {
    if (isEmpty(reply)) {
      turns.splice(-2);
      asked.remove();
      view.node.remove();
      return { answered: false, error: signal.aborted ? null : caught };
    }
    reply.note = signal.aborted ? "Stopped" : "Cut short";
    error = signal.aborted ? null : caught;
  } finally {
    clearInterval(saving);
    removeEventListener("pagehide", save);
    save();
  }
  paint();
  return { answered: true, error };
}

function endInterruptedReply() {
  const reply = turns.at(-1);
  if (!reply || reply.note !== undefined) return null;
  reply.note = "Cut short";
  const [question] = isEmpty(reply) ? turns.splice(-2) : [null];
  save();
  return question;
}

function isEmpty(reply) {
  return !reply.content && !reply.reasoning;
}

function asMessage({ role, content, pictures }) {
  if (!pictures?.length) return { role, content };
  const parts = pictures.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role, content: [...parts, { type: "text", text: content }] };
}

/** Adds the chunks to `reply`, and resolves to its note. */
async function read(chunks, reply, changed) {
  let first, last, ending;
  let tokens = 0;
  for await (const { choices: [choice], usage } of chunks) {
    tokens = usage?.completion_tokens ?? tokens;
    if (!choice) continue;
    last = performance.now();
    first ??= last;
    reply.content += choice.delta.content ?? "";
    reply.reasoning += choice.delta.reasoning ?? "";
    ending = choice.finish_reason ?? ending;
    changed();
  }
  const seconds = (last - first) / 1000;
  return [
    { length: "Reached the token limit", abort: "Stopped by the server" }[ending],
    tokens === 1 ? "1 token" : `${tokens} tokens`,
    tokens > 1 && seconds > 0.1 && `${((tokens - 1) / seconds).toFixed(1)} tokens/s`,
  ].filter(Boolean).join(" · ");
}
