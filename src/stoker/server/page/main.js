// The composer and the header: what a person does, and what follows from it.

import { listModels } from "./api.js";
import { exchange, forget } from "./conversation.js";
import { byId, element } from "./dom.js";
import { watchLoad } from "./load.js";
import { acceptPictures, setPictures, waitingPictures } from "./pictures.js";
import { readSettings, showPanel } from "./settings.js";

const draft = byId("draft");
const models = byId("model");
const hasKeyboard = !matchMedia("(pointer: coarse)").matches;
let running = null; // while a reply streams: its `controller`, and a promise that it is `over`

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  if (running) running.controller.abort();
  else send();
};

draft.oninput = fitDraft;
draft.onkeydown = (event) => {
  // Safari ends an input method's composition before the Enter that does so, which it marks 229.
  const composing = event.isComposing || event.keyCode === 229;
  if (event.key !== "Enter" || event.shiftKey || composing || !hasKeyboard) return;
  event.preventDefault();
  if (!running) send();
};

document.onkeydown = (event) => {
  if (event.key === "Escape" && !event.isComposing) running?.controller.abort();
};

byId("clear").onclick = async () => {
  running?.controller.abort();
  await running?.over;
  forget();
  showError(null);
  showPanel(false);
  draft.focus();
};

acceptPictures(showError);
watchLoad();
showModels().catch(showError);

function send() {
  const text = draft.value;
  const pictures = waitingPictures();
  const settings = (text.trim() || pictures.length) && readSettings();
  if (!settings) return;
  setDraft("");
  setPictures([]);
  showError(null);
  byId("send").textContent = "Stop";
  const controller = new AbortController();
  const fields = { ...settings, model: models.value || undefined };
  const question = { role: "user", content: text, pictures };
  const over = exchange(question, fields, controller.signal).then(({ kept, error }) => {
    running = null;
    byId("send").textContent = "Send";
    showError(error);
    if (!kept) {
      setDraft([text, draft.value].filter(Boolean).join("\n\n"));
      setPictures([...pictures, ...waitingPictures()]);
    }
    // The server may have been restarted with another model, or the key given only now.
    if (error ? models.value : kept && !models.value) showModels().catch(() => {});
  });
  running = { controller, over };
}

async function showModels() {
  const names = await listModels();
  const chosen = models.value;
  models.replaceChildren(...names.map((name) => element("option", { value: name }, [name])));
  if (names.includes(chosen)) models.value = chosen;
  models.hidden = false;
  document.title = `${models.value} · stoker`;
}

function showError(error) {
  byId("error").hidden = !error;
  byId("error").textContent = error?.message ?? "";
}

function setDraft(text) {
  draft.value = text;
  fitDraft();
}

function fitDraft() {
  draft.style.height = "auto";
  draft.style.height = `${draft.scrollHeight}px`;
}
