// Values that survive a reload. Where the browser refuses to keep them, the page says so.

import { byId } from "./dom.js";

const refused = new Set(); // the names of what is not saved

const keyOf = (name) => `stoker:${location.pathname}:${name}`; // one origin may proxy several servers

/** A value in `localStorage` or `sessionStorage`. `write` returns whether the browser took it. */
export function stored(area, name) {
  return {
    read(otherwise) {
      try {
        return JSON.parse(window[area].getItem(keyOf(name))) ?? otherwise;
      } catch {
        return otherwise;
      }
    },
    write(value) {
      try {
        window[area].setItem(keyOf(name), JSON.stringify(value));
        return true;
      } catch {
        return false;
      }
    },
  };
}

export function noteSaved(name, saved) {
  if (saved) refused.delete(name);
  else refused.add(name);
  const names = new Intl.ListFormat("en").format(refused);
  byId("unsaved").hidden = !refused.size;
  byId("unsaved").textContent = `The browser refuses to save the ${names}.`;
}
