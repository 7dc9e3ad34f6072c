// The conversations that all tabs share, in IndexedDB.
//
// `chats` has {id, title, model, updated, revision} for the list, and `turns` the rest, both by id.

import { resultOf, randomName, settled } from "./shelf.js";

const NAME = `stoker-chats:${location.pathname}`; // one origin may proxy several servers
const TABLES = ["chats", "turns"];

const channel = new BroadcastChannel(NAME);
const listeners = [];
let opening = null;

channel.onmessage = () => listeners.forEach((listener) => listener());

/** For a change by any tab. */
export const onChange = (listener) => listeners.push(listener);

export async function listChats() {
  const { chats } = await begin("readonly");
  return (await resultOf(chats.getAll())).sort((a, b) => b.updated - a.updated);
}

/** Resolves to {chat, turns}, or to null. */
export async function readChat(id) {
  const tables = await begin("readonly");
  const [chat, turns] = await Promise.all(TABLES.map((name) => resultOf(tables[name].get(id))));
  return chat ? { chat, turns } : null;
}

/** Resolves to `chat` as it is stored. If another tab has changed it meanwhile, it becomes a new one. */
export async function writeChat(chat, turns) {
  const tables = await begin("readwrite");
  const stored = chat.id && (await resultOf(tables.chats.get(chat.id)));
  const isOwn = chat.id && (!stored || stored.revision === chat.revision);
  const written = { ...chat, id: isOwn ? chat.id : randomName(), revision: randomName() };
  tables.chats.put(written);
  tables.turns.put(turns, written.id);
  await finish(tables);
  return written;
}

export async function deleteChat(id) {
  const tables = await begin("readwrite");
  for (const name of TABLES) tables[name].delete(id);
  await finish(tables);
}

async function begin(mode) {
  const transaction = (await (opening ??= open())).transaction(TABLES, mode);
  return Object.fromEntries(TABLES.map((name) => [name, transaction.objectStore(name)]));
}

async function finish({ chats: { transaction } }) {
  await settled(transaction);
  channel.postMessage(null);
  channel.onmessage();
}

function open() {
  const request = indexedDB.open(NAME, 1);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("chats", { keyPath: "id" });
    request.result.createObjectStore("turns");
  };
  return resultOf(request);
}
