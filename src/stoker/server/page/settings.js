// The settings form, and the button that shows its panel on a narrow screen.

import { byId } from "./dom.js";
import { noteSaved, stored } from "./storage.js";
import { kept } from "./tab.js";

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
byId("toggle").onclick = () => showPanel(!document.body.classList.contains("panel-open"));

export function showPanel(open) {
  document.body.classList.toggle("panel-open", open);
  byId("toggle").setAttribute("aria-expanded", open);
}

/** The fields that are filled in. If one is wrong, points at it and returns null. */
export function readSettings() {
  if (!form.checkValidity()) {
    showPanel(true);
    form.reportValidity();
    return null;
  }
  const valueOf = (field) => (field.type === "number" ? field.valueAsNumber : field.value);
  const given = fields.filter((field) => field.value.trim());
  return Object.fromEntries(given.map((field) => [field.name, valueOf(field)]));
}
