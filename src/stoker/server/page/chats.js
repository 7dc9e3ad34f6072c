// The list of conversations, and the archive's copy of the one that this tab has open.

import { deleteChat, listChats, onChange, readChat, writeChat } from "./archive.js";
import { byId, element, onFirstClick } from "./dom.js";
import { noteSaved, stored } from "./storage.js";
import { kept } from "./tab.js";

const TITLE_LETTERS = 80;

const saved = kept("chat");
let current = saved.read({}); // its record in the archive, as this tab last saw it
const behind = stored("sessionStorage", "unarchived"); // whether the archive lacks its last change
let queue = Promise.resolve();

/** Each step sees the record that the one before it has left. */
function inOrder(step) {
  const result = queue.then(step);
  queue = result.catch(() => {});
  return result;
}

function setCurrent(chat) {
  current = chat;
  saved.write(chat);
  for (const button of byId("chat-list").querySelectorAll("[data-id]")) {
    button.setAttribute("aria-current", button.dataset.id === chat.id);
  }
}

export const isCurrent = (id) => id === current.id;

/** These wait for the writes under way. */
export const isArchived = () => inOrder(() => !behind.read(false));
export const findChat = (id) => inOrder(() => readChat(id));

/** Resolves to the archive's turns of the open conversation, unless another tab has changed them. */
export async function archivedTurns() {
  const found = current.id && (await findChat(current.id).catch(() => null));
  return found && found.chat.revision === current.revision ? found.turns : [];
}

/** Resolves to whether the browser took the open conversation's turns. */
export function archive(turns, model) {
  const copy = structuredClone(turns);
  const writing = inOrder(async () => {
    behind.write(true);
    if (copy.length) {
      const title = [...copy[0].content.trim().slice(0, 2 * TITLE_LETTERS)].slice(0, TITLE_LETTERS).join("");
      const fields = { title: title || "A picture", model: model ?? current.model, updated: Date.now() };
      setCurrent(await writeChat({ ...current, ...fields }, copy));
    } else if (current.id) {
      const { id, revision } = current;
      setCurrent({});
      if ((await readChat(id))?.chat.revision === revision) await deleteChat(id);
    }
    behind.write(false);
  });
  return writing.then(() => true, () => false).then((isSaved) => (noteSaved("list of chats", isSaved), isSaved));
}

/** Makes another record the open one, or with none a new one. Resolves to the one before. */
export function switchTo(chat = {}) {
  return inOrder(() => {
    const before = current;
    setCurrent(chat);
    behind.write(false);
    return before;
  });
}

/** `open` and `remove` are given a chat's id. */
export function showChats({ open, remove }) {
  const row = ({ id, title }) => {
    const attributes = { type: "button", title, dir: "auto", "data-id": id, "aria-current": isCurrent(id) };
    const opener = element("button", attributes, [title]);
    const remover = element("button", { type: "button", "aria-label": `Delete the chat: ${title}` }, ["×"]);
    opener.onclick = () => open(id);
    remover.onclick = onFirstClick(() => remove(id));
    return element("li", {}, [opener, remover]);
  };
  const update = () => listChats().then((chats) => byId("chat-list").replaceChildren(...chats.map(row)), () => {});
  onChange(update);
  update();
}
