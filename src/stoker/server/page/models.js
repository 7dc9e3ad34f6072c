// The choice of a model, and whether it is loaded.

import { listModels, loadModel } from "./api.js";
import { byId, element, updateChildren } from "./dom.js";
import { kept } from "./tab.js";

const POLLING_PERIOD_MS = 1000;
const STATES = { unloaded: "not loaded", unloading: "not loaded", loading: "loading…" };

const saved = kept("model");
const menu = byId("model");
let cards = [];
let comeAndGo = false; // whether the server loads its models as they are wanted
let awaited = null; // the name of one that this page has asked for

const chosenCard = () => cards.find((card) => card.id === menu.value);

export const hasModels = () => cards.length > 0;
export const chosenModel = () => menu.value || saved.read("") || undefined;
export const takesPictures = () => chosenCard()?.input_modalities?.includes("image") ?? true;

/** Throws if the server cannot be asked. */
export async function showModels(options) {
  const all = await listModels(options);
  cards = all.filter((card) => card.runner !== "pooling");
  if (!cards.length) throw new Error("This server has no model that chats.");
  comeAndGo ||= new Set(all.map((card) => card.root)).size > 1 || all.some((card) => STATES[card.status?.value]);
  const names = cards.map((card) => card.id);
  const loaded = cards.find((card) => card.status?.value === "loaded")?.id;
  const chosen = [menu.value, saved.read(""), loaded].find((name) => names.includes(name));
  updateChildren(menu, names.map((name) => element("option", { value: name }, [name])));
  menu.value = chosen ?? names[0];
  menu.hidden = false;
  showChoice();
}

/** Goes back to a conversation's model, if the server still has it. It loads with the next message. */
export function chooseModel(name) {
  if (!cards.some((card) => card.id === name)) return;
  menu.value = name;
  saved.write(name);
  showChoice();
}

export function watchModels(showError) {
  menu.onchange = async () => {
    const name = menu.value;
    chooseModel(name);
    if (!comeAndGo) return;
    showError(null);
    awaited = name;
    showChoice();
    await loadModel(name).catch((error) => menu.value === name && showError(error));
    if (awaited === name) awaited = null;
    await refresh();
  };
  const refresh = () => showModels({ asks: false }).catch(() => {});
  const poll = async () => {
    if (comeAndGo && !document.hidden) await refresh();
    setTimeout(poll, POLLING_PERIOD_MS);
  };
  poll();
}

function showChoice() {
  const { value, error } = chosenCard().status ?? {};
  const isWaiting = awaited === menu.value && value !== "loaded";
  const state = isWaiting ? STATES.loading : error && value !== "loading" ? "failed to load" : STATES[value];
  const text = state ?? (comeAndGo ? "loaded" : "");
  if (byId("model-state").textContent !== text) byId("model-state").textContent = text;
  byId("attach").hidden = !takesPictures();
  document.title = `${menu.value} · stoker`;
}
