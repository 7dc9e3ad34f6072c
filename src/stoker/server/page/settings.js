// The settings form, and the button that shows its panel on a narrow screen.

import { byId } from "./dom.js";
import { stored } from "./storage.js";

const saved = stored("localStorage", "settings");
const form = byId("settings");
const fields = [...form.elements];

const values = saved.read({});
for (const field of fields) field.value = values[field.name] ?? "";
form.oninput = () => saved.write(Object.fromEntries(new FormData(form)));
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
