// The API key, which is asked for when the server first refuses, and kept until the tab closes.

import { byId } from "./dom.js";
import { stored } from "./storage.js";

const saved = stored("sessionStorage", "key");
let key = saved.read("");
let asking = null; // calls that are refused together share one question

export const keyHeaders = () => (key ? { Authorization: `Bearer ${key}` } : {});

/** Resolves to whether a key was given. */
export const askForKey = () => (asking ??= ask().finally(() => (asking = null)));

async function ask() {
  const dialog = byId("key-dialog");
  byId("key-note").textContent = key
    ? "The server did not accept that key."
    : "It was started with --api-key. The key is kept until you close this tab.";
  dialog.returnValue = "";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  if (!dialog.returnValue) return false;
  key = byId("key").value.trim();
  byId("key").value = "";
  saved.write(key);
  return true;
}
