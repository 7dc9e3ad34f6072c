// What one tab keeps across a reload.
//
// Text goes to session storage, which is written at once and goes with the tab, and to the shelf
// only if it does not fit. Pictures go to the shelf, and the text has their names.

import { randomName, shelve, shelved, shelvedNames, unshelve } from "./shelf.js";
import { noteSaved, stored } from "./storage.js";

const PICTURE = "picture:";
const isName = (text) => text.startsWith(PICTURE);

const names = new Map(shelvedNames().filter(isName).map((name) => [shelved(name), name])); // by URL
const uses = new Map(); // the URLs of each value's pictures
const refused = new Set(); // URLs

/** How many pictures were not there to be read back. */
export let lostPictures = 0;

/** A value of JSON. It, or each of its items, may have `pictures`: a list of data URLs. */
export function kept(name) {
  const near = stored("sessionStorage", name);
  return {
    read(otherwise) {
      const urls = [];
      uses.set(name, urls);
      return withPictures(near.read(null) ?? shelved(name) ?? otherwise, (each) => {
        const url = isName(each) ? shelved(each) : each;
        if (url) urls.push(url);
        else lostPictures += 1;
        return url ?? [];
      });
    },
    write(whole) {
      const urls = [];
      uses.set(name, urls);
      const value = withPictures(whole, (url) => {
        urls.push(url);
        return names.get(url) ?? addPicture(url);
      });
      if (near.write(value)) {
        unshelve(name);
        noteSaved(name, true);
      } else {
        near.write(null);
        shelve(name, value).then((saved) => noteSaved(name, saved));
      }
      setTimeout(dropUnusedPictures); // not now: one may be on its way to another value
    },
  };
}

/** A copy, with `replace` applied to each picture. */
function withPictures(value, replace) {
  if (Array.isArray(value)) return value.map((each) => withPictures(each, replace));
  return value.pictures ? { ...value, pictures: value.pictures.flatMap(replace) } : structuredClone(value);
}

function addPicture(url) {
  const name = PICTURE + randomName();
  names.set(url, name);
  shelve(name, url).then((saved) => {
    if (!saved && names.has(url)) refused.add(url);
    noteSaved("pictures", !refused.size);
  });
  return name;
}

function dropUnusedPictures() {
  const used = new Set([...uses.values()].flat());
  for (const [url, name] of names) {
    if (used.has(url)) continue;
    names.delete(url);
    refused.delete(url);
    unshelve(name);
  }
  noteSaved("pictures", !refused.size);
}
