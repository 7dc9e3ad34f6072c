// How a turn of the conversation looks. A turn is {role, content}. A question also has its
// `pictures`, and a reply its `reasoning` and, once it is over, a `note` on how it went.

import { copyButton, element, updateChildren } from "./dom.js";
import { markdown } from "./markdown.js";
import { thumbnail } from "./pictures.js";

export function questionView(turn) {
  const attributes = { class: "turn user", "aria-label": "You", dir: "auto" };
  return element("article", attributes, [...turn.pictures.map(thumbnail), turn.content]);
}

/** Returns the node, and a function that brings it up to date with the turn. */
export function replyView(turn) {
  const summary = element("summary");
  const thoughts = element("div", { dir: "auto" });
  const fold = element("details", {}, [summary, thoughts]);
  const prose = element("div", { class: "prose" });
  const note = element("span", { class: "quiet" });
  const footer = element("footer", {}, [note, copyButton(() => turn.content)]);
  const node = element("article", { class: "turn", "aria-label": "Reply" }, [fold, prose, footer]);

  function update() {
    const running = turn.note === undefined;
    const reasoning = turn.reasoning.trim();
    node.setAttribute("aria-busy", running);
    fold.hidden = !reasoning;
    summary.textContent = running && !turn.content ? "Reasoning…" : "Reasoning";
    if (thoughts.textContent !== reasoning) thoughts.textContent = reasoning;
    updateChildren(prose, markdown(turn.content));
    footer.hidden = running;
    note.textContent = turn.note ?? "";
  }

  update();
  return { node, update };
}
