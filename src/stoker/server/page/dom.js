// Making nodes. Strings become text nodes, so no text is ever parsed as HTML.

export const byId = (id) => document.getElementById(id);

/** Every tag here that begins with m is one of MathML. */
export function element(tag, attributes = {}, children = []) {
  const space = ["svg", "path"].includes(tag) ? "2000/svg" : tag.startsWith("m") ? "1998/Math/MathML" : "1999/xhtml";
  const node = document.createElementNS(`http://www.w3.org/${space}`, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children) node.append(child);
  return node;
}

/** Replaces only the children that differ, so that the others keep their selection and scroll. */
export function updateChildren(parent, nodes) {
  nodes.forEach((node, index) => {
    const old = parent.children[index];
    if (!old) parent.append(node);
    else if (!old.isEqualNode(node)) old.replaceWith(node);
  });
  while (parent.children.length > nodes.length) parent.lastElementChild.remove();
}

export function button(label, onclick) {
  return Object.assign(element("button", { type: "button" }, [label]), { onclick });
}

/** For a button that deletes: a double click's second half would hit what has moved up into its place. */
export const onFirstClick = (act) => (event) => event.detail > 1 || act();

export function copyButton(getText) {
  const button = element("button", { type: "button" }, ["Copy"]);
  button.hidden = !navigator.clipboard; // browsers offer it on HTTPS and loopback only
  button.onclick = async () => {
    const written = navigator.clipboard.writeText(getText());
    button.textContent = await written.then(() => "Copied", () => "Not allowed");
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
  return button;
}
