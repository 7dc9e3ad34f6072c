// The composer and the header: what a person does, and what follows from it.

import { listModels } from "./api.js";
import { exchange, forget, unanswered } from "./conversation.js";
import { byId, element } from "./dom.js";
import { watchLoad } from "./load.js";
import { acceptPictures, setPictures, waitingPictures } from "./pictures.js";
import { readSettings, showPanel } from "./settings.js";
import { kept, lostPictures } from "./tab.js";

const savedDraft = kept("draft");
const savedModel = kept("model");
const draft = byId("draft");
const models = byId("model");
const hasKeyboard = !matchMedia("(pointer: coarse)").matches;
let running = null; // while a reply streams: its `controller`, and a promise that it is `over`

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  if (running) running.controller.abort();
  else send();
};

models.onchange = () => savedModel.write(models.value);

draft.oninput = draftChanged;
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

setDraft(savedDraft.read("") + draft.value); // a quick hand may have typed already
if (unanswered) takeBack(unanswered);
if (lostPictures) showError(new Error(`The browser has not kept ${lostPictures} of the pictures.`));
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
  const fields = { ...settings, model: models.value || savedModel.read("") || undefined };
  const question = { role: "user", content: text, pictures };
  const over = exchange(question, fields, controller.signal).then(({ answered, error }) => {
    running = null;
    byId("send").textContent = "Send";
    showError(error);
    if (!answered) takeBack(question);
    // The server may have been restarted with another model, or the key given only now.
    if (error ? fields.model : answered && !models.value) showModels().catch(() => {});
  });
  running = { controller, over };
}

/** Puts a question back into the composer, before whatever is there. */
function takeBack({ content, pictures }) {
  setDraft([content, draft.value].filter(Boolean).join("\n\n"));
  setPictures([...pictures, ...waitingPictures()]);
}

async function showModels() {
  const names = await listModels();
  const chosen = savedModel.read("");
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
  draftChanged();
}

function draftChanged() {
  savedDraft.write(draft.value);
  draft.style.height = "auto";
  draft.style.height = `${draft.scrollHeight}px`;
}
