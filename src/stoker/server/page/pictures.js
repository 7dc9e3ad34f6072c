// The pictures that wait in the composer, as data URLs of the files' own bytes.

import { byId, element } from "./dom.js";
import { takesPictures } from "./models.js";
import { kept } from "./tab.js";

const saved = kept("tray");
const tray = byId("tray");
const chooser = byId("chooser");

export const thumbnail = (url) => element("img", { src: url, alt: "Picture" });
export const waitingPictures = () => Array.from(tray.querySelectorAll("img"), (image) => image.src);

tray.append(...saved.read({ pictures: [] }).pictures.map(removable));

export function setPictures(urls) {
  tray.replaceChildren(...urls.map(removable));
  saved.write({ pictures: urls });
}

/** Takes files that are chosen, pasted, or dropped anywhere on the page. */
export function acceptPictures(showError) {
  async function add(files) {
    if (!takesPictures()) return showError(new Error("This model takes no pictures."));
    showError(null);
    for (const file of files) {
      await read(file).then((url) => setPictures([...waitingPictures(), url]), showError);
    }
    byId("draft").focus();
  }
  const take = (event, { files }) => {
    if (!files.length) return;
    event.preventDefault();
    add([...files]);
  };
  byId("attach").onclick = () => chooser.click();
  chooser.onchange = (event) => {
    take(event, chooser);
    chooser.value = ""; // or the same file could not be chosen again
  };
  document.ondrop = (event) => take(event, event.dataTransfer);
  document.ondragover = (event) => {
    if (event.dataTransfer.types.includes("Files")) event.preventDefault();
  };
  document.onpaste = (event) => {
    // Office programs copy a picture of the text along with it.
    if (!event.clipboardData.types.includes("text/rtf")) take(event, event.clipboardData);
  };
}

function removable(url) {
  const button = element("button", { type: "button", title: "Remove" }, [thumbnail(url)]);
  button.setAttribute("aria-label", "Remove picture");
  button.onclick = () => {
    button.remove();
    saved.write({ pictures: waitingPictures() });
    byId("draft").focus();
  };
  return button;
}

function read(file) {
  return new Promise((resolve, reject) => {
    if (!file.type.startsWith("image/")) throw new Error(`${file.name} is not a picture.`);
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}
