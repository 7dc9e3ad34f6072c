// What a person does, and what follows from it.

import { deleteChat, writeChat } from "./archive.js";
import { archive, archivedTurns, findChat, isArchived, isCurrent, showChats, switchTo } from "./chats.js";
import { actions, exchange, setTurns, turns, unanswered, wasInterrupted } from "./conversation.js";
import { byId } from "./dom.js";
import { scrollToEnd, whileFollowing } from "./follow.js";
import { watchLoad } from "./load.js";
import { chooseModel, chosenModel, hasModels, showModels, watchModels } from "./models.js";
import { acceptPictures, setPictures, waitingPictures } from "./pictures.js";
import { readSettings, showPanel } from "./settings.js";
import { kept, lostPictures } from "./tab.js";
import { isSending } from "./turns.js";

const savedDraft = kept("draft");
const draft = byId("draft");
let running = null; // while a reply streams: its `controller`, and a promise that it is `over`
let changes = Promise.resolve();

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  if (running) running.controller.abort();
  else send();
};

draft.oninput = draftChanged;
draft.onkeydown = (event) => {
  if (!isSending(event)) return;
  event.preventDefault();
  if (!running) send();
};

document.onkeydown = (event) => {
  if (event.key === "Escape" && !event.isComposing) running?.controller.abort();
};

byId("clear").onclick = () =>
  change(async () => {
    if (!(await mayLeave())) return;
    const [before, isListed] = [[...turns], isArchived()];
    const chat = await show({}, []);
    if (!before.length) return;
    if (await isListed) return offerUndo("The last chat is in the list.", () => show(chat, before));
    offerUndo("The last chat is not saved.", () => show(chat, before).then(() => archive(turns)));
  });

actions.retry = (place) => change(() => askAgain(place, turns[place]?.content));
actions.edit = (place, text) => change(() => askAgain(place, text));
actions.remove = (place) =>
  change(() => {
    const before = [...turns];
    replaceTurns(before.toSpliced(place, 2));
    offerUndo("The question and its reply are deleted.", () => replaceTurns(before));
  });

showChats({
  open(id) {
    if (isCurrent(id) && running) return showPanel(null);
    change(async () => {
      const found = (await mayLeave()) && (await findChat(id));
      if (found && !running) await show(found.chat, found.turns);
    });
  },
  async remove(id) {
    const wasOpen = isCurrent(id);
    if (wasOpen) await change(() => show({}, []));
    const found = await findChat(id); // only now, with the reply that has been stopped
    if (!found) return;
    await deleteChat(id);
    offerUndo("The chat is deleted.", async () => {
      const restored = await writeChat(found.chat, found.turns);
      if (wasOpen) await show(restored, found.turns);
    });
  },
});
setDraft(savedDraft.read("") + draft.value); // a quick hand may have typed already
if (unanswered) takeBack(unanswered);
catchUp();
if (lostPictures) showError(new Error(`The browser has not kept ${lostPictures} of the pictures.`));
acceptPictures(showError);
watchLoad();
watchModels(showError);
showModels().catch(showError);

/** After a reload, the tab or the archive may lack some of the open conversation. */
async function catchUp() {
  // A retry that had no word yet replaces nothing.
  const archived = unanswered ? await archivedTurns() : [];
  const isBehind = (wasInterrupted && !unanswered) || isCurrent(undefined) || !(await isArchived());
  if (running) return;
  if (archived.length > turns.length) setTurns(archived);
  else if (turns.length && isBehind) archive(turns);
}

/** Whether the open conversation is safe in the list, or the person can do without it. */
async function mayLeave() {
  const isSafe = !turns.length || (await isArchived()) || (await archive(turns));
  return !running && (isSafe || confirm("The browser refuses to save this chat. Leave it all the same?"));
}

/** Stops any reply, and then changes the conversation. One change ends before the next begins. */
function change(act) {
  running?.controller.abort();
  const next = async () => {
    running?.controller.abort();
    await running?.over;
    showError(null);
    offerUndo(null);
    await act();
  };
  return (changes = changes.then(next).catch(showError));
}

/** Opens another conversation, and resolves to the record of the one before. */
function show(chat, others) {
  const switching = switchTo(chat);
  setTurns(others);
  scrollToEnd();
  chooseModel(chat.model);
  showPanel(null);
  draft.focus();
  return switching;
}

function replaceTurns(others) {
  setTurns(others);
  archive(turns);
}

function send() {
  const question = { role: "user", content: draft.value, pictures: waitingPictures() };
  const settings = (question.content.trim() || question.pictures.length) && readSettings();
  if (!settings) return;
  setDraft("");
  setPictures([]);
  offerUndo(null);
  ask(question, settings, (answered) => answered || takeBack(question));
}

/** The turns from this question on give way to the new reply, if there is one. */
function askAgain(place, content) {
  const before = [...turns];
  if (!before[place]) return takeBack({ content, pictures: [] }); // its reply was stopped before a word
  const settings = readSettings();
  if (!settings) return;
  setTurns(before.slice(0, place));
  ask({ ...before[place], content }, settings, (answered) => {
    if (answered) return offerUndo("The earlier reply, and all after it, are replaced.", () => replaceTurns(before));
    setTurns(before);
    if (content !== before[place].content) takeBack({ content, pictures: [] });
  });
}

function ask(question, settings, ended) {
  showError(null);
  byId("send").textContent = "Stop";
  const controller = new AbortController();
  const model = chosenModel();
  const over = exchange(question, { ...settings, model }, controller.signal).then(({ answered, error }) => {
    running = null;
    byId("send").textContent = "Send";
    showError(error);
    if (answered) archive(turns, model);
    ended(answered);
    // The server may have been restarted with another model, or the key given only now.
    if (error ? model : answered && !hasModels()) showModels().catch(() => {});
  });
  running = { controller, over };
}

/** Puts a question back into the composer, before whatever is there. */
function takeBack({ content, pictures }) {
  setDraft([content, draft.value].filter(Boolean).join("\n\n"));
  setPictures([...pictures, ...waitingPictures()]);
}

/** The offer stands until the conversation next changes. With null, it ends. */
function offerUndo(text, undo) {
  byId("undo").hidden = !text;
  byId("undone").textContent = text ?? "";
  byId("undo").lastElementChild.onclick = () => change(undo);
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
  whileFollowing(() => {
    draft.style.height = "auto";
    draft.style.height = `${draft.scrollHeight}px`;
  });
}
