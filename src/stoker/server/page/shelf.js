// The tab's values that are too large for its session storage, in IndexedDB.
//
// That outlives the tab and is shared with the others. So a record's key is [owner, name], where
// the owner is a random word in session storage, and what no tab has touched for a week is deleted.

import { stored } from "./storage.js";

const DAY_MS = 24 * 60 * 60 * 1000;
const LIFETIME_MS = 7 * DAY_MS;

// Not `randomUUID`, which browsers offer on HTTPS and loopback only.
export const randomName = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

const claim = stored("sessionStorage", "shelf");
const earlier = claim.read({});
// A duplicated tab finds the first one's claim still held, and goes on with a copy.
const owner = (!earlier.held && earlier.owner) || randomName();
const values = new Map();
let database = null;
let unfinished = 0;

const opening = open();
if (earlier.filled) await restore().catch(() => {}); // whoever misses a value says so
hold(true);
addEventListener("pageshow", () => hold(true));
addEventListener("pagehide", () => hold(false));
addEventListener("beforeunload", (event) => unfinished && event.preventDefault());
setInterval(() => touch().catch(() => {}), DAY_MS);
touch().then(sweep).catch(() => {});

export const shelved = (name) => values.get(name);
export const shelvedNames = () => [...values.keys()];

/** Resolves to whether the browser took it. */
export function shelve(name, value) {
  values.set(name, value);
  hold(true);
  unfinished += 1;
  const writing = change((records, owners) => {
    records.put(value, [owner, name]);
    owners.put(Date.now(), owner);
  });
  return writing.then(() => true, () => false).finally(() => (unfinished -= 1));
}

export function unshelve(name) {
  if (values.delete(name)) change((records) => records.delete([owner, name])).catch(() => {});
}

function hold(held) {
  claim.write({ owner, held, filled: values.size > 0 });
}

async function open() {
  const request = indexedDB.open("stoker", 1);
  request.onupgradeneeded = () => ["records", "owners"].map((name) => request.result.createObjectStore(name));
  database = await resultOf(request);
}

async function restore() {
  for (const [[, name], value] of await entries("records", allOf(earlier.owner))) {
    if (owner === earlier.owner) values.set(name, value);
    else shelve(name, value);
  }
}

function touch() {
  return change((_, owners) => values.size && owners.put(Date.now(), owner));
}

async function sweep() {
  const stale = (await entries("owners")).filter(([, time]) => Date.now() - time > LIFETIME_MS);
  await change((records, owners) => {
    for (const [name] of stale) {
      records.delete(allOf(name));
      owners.delete(name);
    }
  });
}

async function entries(table, range) {
  await opening;
  const store = database.transaction(table).objectStore(table);
  const [keys, found] = await Promise.all([store.getAllKeys(range), store.getAll(range)].map(resultOf));
  return keys.map((key, index) => [key, found[index]]);
}

/** `edit` is given both tables, within one transaction. */
async function change(edit) {
  await opening;
  const transaction = database.transaction(["records", "owners"], "readwrite");
  edit(transaction.objectStore("records"), transaction.objectStore("owners"));
  await settled(transaction);
}

export function settled(transaction) {
  transaction.commit(); // at once, so that it does not need the page any more
  return new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
}

function allOf(name) {
  return IDBKeyRange.bound([name], [name, []]); // an array sorts after every string
}

export function resultOf(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}
