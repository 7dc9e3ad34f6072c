// How a turn of the conversation looks. A turn is {role, content}. A question also has its
// `pictures`, and a reply its `reasoning` and, once it is over, a `note` on how it went.

import { button, copyButton, element, onFirstClick, updateChildren } from "./dom.js";
import { markdown } from "./markdown.js";
import { thumbnail } from "./pictures.js";

export function questionView(turn, { edit, remove }) {
  const attributes = { class: "turn user", "aria-label": "You", dir: "auto" };
  const bubble = element("article", attributes, [...turn.pictures.map(thumbnail), turn.content]);
  const footer = element("footer", {}, [button("Edit", startEditing), button("Delete", onFirstClick(remove))]);
  const node = element("div", { class: "question" }, [bubble, footer]);

  function startEditing() {
    const field = element("textarea", { "aria-label": "Your question", dir: "auto", rows: 4 }, [turn.content]);
    const cancel = () => {
      node.replaceChildren(bubble, footer);
      footer.firstChild.focus();
    };
    const accept = () => (field.value.trim() || turn.pictures.length) && edit(field.value);
    field.onkeydown = (event) => {
      if (event.key === "Escape" && !event.isComposing) (event.stopPropagation(), cancel());
      if (isSending(event)) (event.preventDefault(), accept());
    };
    node.replaceChildren(field, element("footer", {}, [button("Cancel", cancel), button("Ask again", accept)]));
    field.focus();
    field.selectionStart = field.value.length;
  }

  return node;
}

/** Whether a key sends what has been typed. On a touch screen, none does. */
export function isSending(event) {
  // Safari ends an input method's composition before the Enter that does so, which it marks 229.
  const composing = event.isComposing || event.keyCode === 229;
  return event.key === "Enter" && !event.shiftKey && !composing && !matchMedia("(pointer: coarse)").matches;
}

/** Returns the node, and a function that brings it up to date with the turn. */
export function replyView(turn, { retry }) {
  const summary = element("summary");
  const thoughts = element("div", { dir: "auto" });
  const fold = element("details", {}, [summary, thoughts]);
  const prose = element("div", { class: "prose" });
  const note = element("span", { class: "quiet" });
  const footer = element("footer", {}, [note, copyButton(() => turn.content), button("Retry", retry)]);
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
