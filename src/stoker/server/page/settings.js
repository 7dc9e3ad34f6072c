// The settings form, and the buttons that show a panel on a narrow screen.

import { byId } from "./dom.js";
import { noteSaved, stored } from "./storage.js";
import { kept } from "./tab.js";

const TOGGLES = { toggle: "settings", "toggle-chats": "chats" };

// A new tab starts from each field's last edit in any tab. What it has then is its own.
const shared = stored("localStorage", "settings");
const own = kept("settings");
const form = byId("settings");
const fields = [...form.elements];

const filledIn = Object.entries(shared.read({})).filter(([, value]) => value);
const values = { ...Object.fromEntries(filledIn), ...own.read({}) };
own.write(values);
for (const field of fields) field.value = values[field.name] ?? "";
form.oninput = ({ target: { name, value } }) => {
  values[name] = value;
  own.write(values);
  noteSaved("settings of new tabs", shared.write({ ...shared.read({}), [name]: value }));
};
for (const [id, panel] of Object.entries(TOGGLES)) {
  byId(id).onclick = () => showPanel(document.body.dataset.panel === panel ? null : panel);
}

/** "settings", "chats", or null for the conversation. A wide screen shows all three anyway. */
export function showPanel(shown) {
  document.body.dataset.panel = shown ?? "";
  for (const [id, panel] of Object.entries(TOGGLES)) byId(id).setAttribute("aria-expanded", panel === shown);
}

/** The fields that are filled in. If one is wrong, points at it and returns null. */
export function readSettings() {
  if (!form.checkValidity()) {
    showPanel("settings");
    form.reportValidity();
    return null;
  }
  const valueOf = (field) => (field.type === "number" ? field.valueAsNumber : field.value);
  const given = fields.filter((field) => field.value.trim());
  return Object.fromEntries(given.map((field) => [field.name, valueOf(field)]));
}
